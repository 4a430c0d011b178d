"""The sandbox, errors in templates, and the source that they emit."""

import re
import shutil
from collections import Counter

from tests.support.harness import TESTS, Case, snippets
from tests.support.problems import every_kind

OP = """local cuda = require "lib.template"
local op = require "test.common" { tensors = { { "y", role = "out", dtype = "i32", shape = "1" } } }
function op.plan(plan, p)
    %s
    plan:kernel { name = "k", grid = 1, block = 1, body = cuda [[
        y[0] = 1;
        %s
    ]] }
end
return op
"""


class Errors(Case):
    def broken(self, message, lua="", cuda="", subcommand="emit", *more):
        self.write("ops/mine/op.lua", OP % (lua, cuda))
        self.fails(1, message, subcommand, "mine.op", "--ops", "ops", *more)

    def test_lua_errors_name_the_file_and_line(self):
        self.broken("mine/op.lua:4:", "local x = = 1")
        self.broken("mine/op.lua:4: unknown name 'tile'", "local x = tile")
        self.broken("mine/op.lua:4: 'x' is a global", "x = 1")
        self.broken("mine/op.lua:4: there is no attribute or dimension 'Q'", "local x = p.Q")
        self.broken("mine/op.lua:4: there is no tensor or buffer 'z'", 'plan:fill("z", 0)')
        self.broken("mine/op.lua:4:", 'plan:buffer("b", "f32", nil)')
        self.broken("mine/op.lua:7: nothing fills the hole ${size}", cuda="y[0] = ${size};")

    def test_compile_errors_point_into_the_template(self):
        self.broken('mine/op.lua(7): error: identifier "nonsense" is undefined', "", "nonsense();", "compile")
        self.broken("mine/op.lua:7:", "", "nonsense();", "check", "--device", "sim")

    def test_what_nvrtc_lacks_fails_on_the_simulator_too(self):
        for code in "y[0] = RAND_MAX;", "y[0] = std::sqrt(4.0);":
            self.broken("mine/op.lua(7)", "", code, "compile")
            self.broken("mine/op.lua:7:", "", code, "check", "--device", "sim")

    def test_a_simulated_card_has_its_own_limit_of_shared_memory(self):
        self.write("ops/mine/op.lua", (OP % ("", "")).replace("block = 1,", "block = 1, shared = 200000,"))
        words = "run", "mine.op", "--ops", "ops", "--out", self.out, "--mode", "nearest", "--device"
        self.fails(1, "the most is 101376", *words, "sim:sm_86")
        self.kiln(*words, "sim")

    def test_the_sandbox_has_no_way_out(self):
        for name in "os", "io", "debug", "dofile", "loadfile", "package", "collectgarbage", "_G", "xpcall":
            self.broken(f"unknown name '{name}'", f"local x = {name}")
        self.broken("attempt to call a nil value (field 'random')", "math.random()")
        self.broken("attempt to load a binary chunk", 'assert(load("\\27Lua"))')
        self.broken("finalizers", "setmetatable({}, { __gc = function() end })")

    def test_time_and_memory_are_capped(self):
        self.broken("mine/op.lua:4: stopped after", "while true do pcall(function() while true do end end) end")
        self.broken("more than 256 MiB", 'local t = {} for i = 1, 1e9 do t[i] = ("x"):rep(1e6) end')
        self.broken("stack overflow", "local function f() return 1 + f() end f()")

    def test_a_broken_op_hides_no_other(self):
        self.write("ops/later.lua", "return { api = 2 }")
        about = {row["name"]: row["about"] for row in self.report("ops", "--ops", "ops")["ops"]}
        self.assertIn("api is 2", about["later"])
        self.assertIn("conv.forward", about)

    def test_a_file_saved_on_windows(self):
        self.write("ops/mine/op.lua", "\ufeff" + (OP % ("", "")).replace("\n", "\r\n"))
        self.assertIn('#line 6 "mine/op.lua"', self.kiln("emit", "mine.op", "--ops", "ops", "--lines").stdout)


class Manual(Case):
    def test_its_example_op_works(self):
        page = "docs/writing-an-op.md"
        self.write("demo/axpy.lua", snippets(page, "lua")[0])
        check, build, *timed = (line.split()[1:] for line in snippets(page, "sh")[0].splitlines())
        self.assertLess(len((self.folder / "demo/axpy.lua").read_text().splitlines()), 80)
        self.assertEqual(self.report(*check)["checked"], 3)
        self.kiln(*build)
        tuned, bench = (self.report(*words, "--device", "sim") for words in timed)
        self.assertEqual((tuned["tried"], bench["origin"], bench["config"]), (3, "database", tuned["config"]))


class Source(Case):
    def source(self, *words, **env):
        return self.report("emit", *words, "--lines", **env)["source"]

    def test_it_depends_on_no_run_path_size_or_split(self):
        config = "engine=mma,tile_m=64,tile_n=32,tile_k=32,warps=4,stages=3,split_k="
        sources = {self.source("conv.forward", f"N={n}", "--config", config + k) for n, k in ((1, "2"), (10**9, "4"))}
        self.assertEqual(len(sources), 1)
        shutil.copytree(TESTS / "ops", self.folder / "elsewhere")
        self.assertEqual(self.source("test.primitives"), self.source("test.primitives", KILN_OP_PATH="elsewhere"))

    def test_pairs_has_one_order(self):
        lua = (
            "local s = '' for k in pairs { z = 1, b = 1, [2] = 1, a = 1, 1 } do s = s .. k end plan:include('// ' .. s)"
        )
        self.write("ops/mine/op.lua", OP % (lua, ""))
        self.assertIn("// 12abz", self.source("mine.op", "--ops", "ops"))

    def test_it_is_a_pipelined_tensor_core_kernel_with_no_header(self):
        wanted = {
            "mma": ("ldmatrix", "mma.sync.aligned.m16n8k16"),
            "wgmma": ("wgmma.mma_async", "mbarrier.try_wait", "cp.async.bulk"),
        }
        for engine, instructions in wanted.items():
            source = self.kiln("emit", "conv.forward", "--config", f"engine={engine}").stdout
            for instruction in "cp.async.cg", *instructions:
                self.assertIn(instruction, source)
            self.assertIsNone(re.search(r"#include|#line|\$\{", source))

    def test_library_code_points_to_its_own_file(self):
        source = self.source("conv.forward", "--config", "engine=wgmma")
        for name in "tile", "accumulator", "pipeline":
            self.assertIn(f'"lib/gemm/{name}.lua"', source)

    def test_it_has_no_dead_code(self):
        idle = r".*(?:\* 0\b(?!\.)|(?<![\w.])0 \* |if (?:constexpr )?\((?:false|true)\)).*"
        helper = r"^(?!.*\bstruct |extern)\w[\w<>:, *&=]* (\w+)\(.*{"
        for problem in every_kind(self):
            with self.subTest(problem):
                code = re.sub(r"//.*|__global__[^{]*", "", self.kiln("emit", problem).stdout)
                self.assertEqual(re.findall(idle, code), [])
                uses = Counter(re.findall(r"\w+", code))
                self.assertEqual([name for name in re.findall(helper, code, re.MULTILINE) if uses[name] == 1], [])

    def test_only_helpers_that_are_reached_stay(self):
        helpers = """
            int leaf() { return 1; }
            int unreached() { return leaf(); }
            struct Pair {
                int a;
                int first() const { return leaf(); }
                int second() const { return unreached(); }
                Pair operator+(Pair) const { return *this; }
            };
            using Spare = Pair;
        """
        self.write(
            "ops/mine/op.lua", OP % (f"plan:include(cuda [[\n{helpers}]] {{}})", "y[0] = (Pair{} + Pair{}).first();")
        )
        source = self.source("mine.op", "--ops", "ops")
        self.assertEqual(set(re.findall(r"\b(leaf|unreached|first|second|Spare)\b", source)), {"leaf", "first"})
        self.kiln("compile", "mine.op", "--ops", "ops")

    def test_like_code_is_included_once(self):
        lua = 'for _ = 1, 2 do plan:include(cuda "constexpr int q = ${q};" { q = 1 }) end'
        self.write("ops/mine/op.lua", OP % (lua, ""))
        self.assertEqual(self.source("mine.op", "--ops", "ops").count("constexpr int q"), 1)

    def test_a_config_that_needs_timing_is_no_default(self):
        space = """op.space = {
            version = 1, knobs = { { "n", { 1, 2, 3 } } },
            estimate = function(_, c) return -c.n end, needs_timing = function(_, c) return c.n == 3 end,
        }
        return op"""
        self.write("ops/mine/op.lua", (OP % ("", "")).replace("return op", space))
        self.assertEqual(self.report("emit", "mine.op", "--ops", "ops")["config"], "n=2")

    def test_a_loop_takes_no_name_that_an_op_might_want(self):
        lua = """plan:argument("first", 2) plan:argument("step", 3)
            plan:loop { name = "l", over = { "i < 1" }, body = "y(i) = first + step;" }"""
        self.write("ops/mine/op.lua", OP % (lua, ""))
        self.kiln("compile", "mine.op", "--ops", "ops")

    def test_an_ops_own_name_hides_a_primitives(self):
        self.write("ops/mine/op.lua", OP % ("plan:include 'struct Barrier { int own; };'", "y[0] = Barrier{2}.own;"))
        self.kiln("compile", "mine.op", "--ops", "ops")
