"""What the fuser makes of an expression before anything runs: errors, keys, tiles and the size of the source."""

import re

from tests.support.harness import Case

SMALL = "inputs=x:f32[8,12]"
EPILOGUE = "epilogue=function(acc, bias, skip) return gelu(acc + bias) + skip end"
NORM = "fn=function(x, w) return rms_norm(x, w, 1e-6) end", "inputs=x:bf16[B,4096],w:bf16[4096]"
TURN = "fn=function(x, y) return transpose(x) + y end", "inputs=x:bf16[512,1024],y:bf16[1024,512]"

# Its tiles must be a multiple of 64 wide.
PICKY = """custom { name = "picky", body = neg,
    pull = function(tile) if tile[2].count % 64 == 0 then return {tile} end end,
    push = function(tiles) return tiles[1] end }"""


class Errors(Case):
    def refused(self, message, body, inputs=SMALL):
        self.fails(2, message, "emit", "fuse", f"fn=function(x)\n{body} end", inputs)

    def test_they_name_the_place(self):
        self.refused("fn:2: unexpected symbol near 'end'", "return x +")
        self.refused("fn:2: unknown name 'gleu'; did you mean 'gelu'?", "return gleu(x)")
        self.refused("fn:3: add: the shapes [8,12] and [12,8] do not broadcast", "local y = transpose(x)\nreturn x + y")
        self.refused("fn:2: reshape: [8,12] cannot become [7,-1]", "return x:reshape{7, -1}")
        self.refused("fn:2: reduce_sum: an axis is 5; expected a whole number from -2 to 1", "return reduce_sum(x, 5)")
        self.refused("fn:2: Lua cannot compare arrays", "return x < 1")
        self.refused("fn:2: an array has no length", "return x / #x")
        self.refused("fn:2: reshape: its lists are nested too deeply", "local t = {} t[1] = t return reshape(x, t)")
        self.refused("fn: its result: expected an array or a number, not nil", "return nil")
        self.fails(2, "fuse: fn: unknown name 'softmux'", "emit", "fuse", "fn=softmux")

    def test_lua_cannot_branch_on_an_array(self):
        for code, message in (
            ("return select(gt(x, 0) and lt(x, 3), x, 0)", "'and' cannot see the value of an array or a scalar"),
            ("return x.dtype and gt(x, 0) or lt(x, 3)", "'or' cannot see"),
            ("return x or 1", "write logical_or(a, b)"),
            ("return select(not x, 1, 0)", "write logical_not(a)"),
            ("if k then return x end", "Lua's 'if' cannot see"),
            ("if false then elseif 1 and k then end", "Lua's 'elseif' cannot see"),
            ("while k do end", "Lua's 'while' cannot see"),
            ("repeat until (k)", "Lua's 'until' cannot see"),
            ("return x == 0", "write eq(a, b)"),
            ("return { [1] = function() return true ~= k end }, true ~= k", "write ne(a, b)"),
            ("return (({ relu })[k] or neg)(x)", "Lua's '[]' cannot see"),
            ("assert(k)", "Lua's assert cannot see"),
            ("local n = math.tointeger(k)", "Lua's math.tointeger cannot see"),
            ("for _ = 1, k do end", "'for' limit"),
            ("local y = reduce_sum(x, 0, k)", "keep is the scalar k; expected true or false"),
        ):
            words = "emit", "fuse", f"fn=function(x, k)\n{code} end", f"{SMALL},k:bool"
            with self.subTest(code):
                self.assertRegex(self.kiln(*words, status=2).stderr, f"fn:2: .*{re.escape(message)}")

    def test_nor_can_a_module(self):
        self.write("ops/my/layer.lua", 'local _ENV = require "lib.fuse"\nreturn require "my.both"')
        self.write("ops/my/both.lua", "return function(x)\nreturn x and x end")
        self.fails(2, "my/both.lua:2: Lua's 'and' cannot see", "emit", "fuse", "fn=my.layer", "--ops", "ops")

    def test_nothing_that_is_written_is_dropped(self):
        self.refused("fn:2: softmax: it has 3 arguments; expected softmax(x, axis)", "return softmax(x, 0, 1)")
        self.refused("max: it has 3 arguments; expected max(a, b)", "return max(x, 0, 1)")
        self.refused("transpose: it has 3 arguments", "return x:transpose(0, 1)")
        self.refused("keep is 1; expected true or false", "return mean(x, 0, 1)")
        self.refused("axes has a field 'axis'; expected a plain list", "return reduce_sum(x, {axis = 1})")
        self.refused("'ab' has no c", "return einshape(x, 'ab->ba', {c = 2})")
        self.refused("custom has a field 'folows'", "local f = custom{body = neg, folows = {{0, 1}}}")
        self.fails(2, "expected a function", "emit", "fuse", "fn=relu, neg")

    def test_habits_from_other_libraries_are_explained(self):
        self.refused("did you mean 'reduce_sum'?", "return sum(x, -1)")
        self.refused("a shape counts from 1", "return x / x.shape[0]")
        self.refused("an argument is missing or nil; expected rms_norm(x, weight, eps)", "return rms_norm(x, x)")

    def test_settings_with_no_effect(self):
        for op in "gemm", "conv.forward":
            self.fails(2, "inputs is set, but there is no", "emit", op, "inputs=bias:f32[64]")
            self.fails(2, "graph is set, but there is no", "emit", op, "graph=1")
        self.fails(2, "B is 5, but no tensor has that dimension", "emit", "fuse", SMALL, "B=5")
        self.fails(2, "dtype is f16, but every tensor has another", "emit", "fuse", SMALL, "dtype=f16")
        self.refused("inputs has X, which no expression names", "return x", "inputs=X:f16[8]")

    def test_integers_that_no_dtype_holds(self):
        self.refused("no dtype holds both u64 and i8", "return x + cast(x, 'i8')", "inputs=x:u64[8]")
        self.refused("clamp: an operand is 300; expected 0 to 255", "return clamp(0, x, 300)", "inputs=x:u8[8]")
        self.refused("pow: an operand is -1; expected 0 to", "return x ^ -1", "inputs=x:i32[8]")

    def test_parameters(self):
        self.refused("inputs has y, which no expression names", "return x", f"{SMALL},y:f32[3]")
        self.refused("inputs has 'x:f32[8,Q]'", "return x", "inputs=x:f32[8,Q]")
        self.fails(2, "a parameter b, but that name is the op's own", "emit", "gemm", "epilogue=function(s, b) end")
        self.fails(2, "prologue must return one array of the shape of a", "emit", "gemm", "prologue=transpose", "K=8")

    def test_users_rules(self):
        self.refused("the rule of custom: fn:2: no", "return custom{body = neg, pull = function() error 'no' end}(x)")
        self.refused("expected a span", "return custom{body = neg, pull = function() return {{1, 2}} end}(x)")
        self.refused("it has no pull rule", "return custom{body = neg}(x)")

    def test_a_graph_past_the_limit(self):
        self.refused("an expression may have 1024 operations", "for i = 1, 1e9 do x = x + i end return x")


class Source(Case):
    def source(self, *words):
        return self.report("emit", *words)["source"]

    def test_shared_values_are_written_once(self):
        for step in "x + x", "x * sin(x) + x", "x + transpose(x)", "softmax(x)", "dot_general(x, x, {{1}, {0}})":
            source = self.source(
                "fuse", f"fn=function(x) for _ = 1, 50 do x = {step} end return x end", "inputs=x[8,8]"
            )
            self.assertLess(source.count("\n"), 50 * 80, step)

    def test_no_numbered_name_can_come_to_hide_a_type(self):
        source = self.source("fuse", "fn=function(x) return softmax(tile(x, {1, 3})) end", SMALL)
        stems = set(re.findall(r"\b([a-z_]+)\d+ = ", source.split("__global__")[1]))
        self.assertGreater(len(stems), 3)
        self.assertFalse(stems & {"i", "u", "f", "bf"})

    def test_it_shows_the_tile_that_each_input_needs(self):
        source = self.source("fuse", *TURN, "config=threads=128,width=8,pieces=2,staged_rows=32")
        self.assertIn("x needs [64,32] at [g1 * 64,g0 * 32]", source)
        self.assertIn("y needs [32,64] at [g0 * 32,g1 * 64]", source)
        source = self.source("gemm", EPILOGUE, "config=tile_m=128,tile_n=64")
        self.assertIn("bias needs [64] at [g1 * 64]", source)
        self.assertIn("skip needs [128,64] at [g0 * 128,g1 * 64]", source)

    def test_tiles_decide_what_is_staged_and_how_wide_the_loads_are(self):
        self.assertEqual(len(re.findall(r"const transposed\d+ =", self.source("fuse", *TURN))), 1)
        for start, step in (8, 8), (2, 2), (3, 1):
            fn = f"fn=function(x) return slice(x, {{0, {start}}}, {{false, {start + 64}}}) end"
            source = self.source("fuse", fn, "inputs=x:f16[B,80]", "config=width=8")
            self.assertIn(f"LoadedVector<f16, 8, {step}> x_vector", source)

    def test_a_users_rule_refuses_tilings(self):
        epilogue = f"epilogue=function(acc) return {PICKY}(acc) end"
        self.assertIn("output gets", self.source("gemm", epilogue, "config=tile_n=64"))
        self.fails(2, "not_rectangular: picky from", "emit", "gemm", epilogue, "config=tile_n=32")

    def test_one_source_serves_every_batch_and_scalar(self):
        self.assertEqual(
            *(self.source("fuse", *NORM, f"B={rows}", "config=threads=128,width=8,lanes=128") for rows in (5, 70000))
        )

    def test_packed_leading_dimensions_cost_no_division(self):
        source = self.source("fuse.backward", NORM[0], "inputs=x:bf16[B,B2,4096],w:bf16[4096]")
        self.assertNotRegex(source, r"[/%] u\d+\(B2\)")
        self.assertEqual(source.count("__global__"), 2)  # the second only adds the parts of w's gradient

    def test_products_use_the_tensor_cores(self):
        dot = "fn=function(x, w) return dot_general(x, w, {{1}, {1}}) end"
        self.assertIn("wgmma", self.source("fuse", dot, "inputs=x:bf16[B,64],w:bf16[64,64]", "--arch", "sm_90a"))
        swiglu = "epilogue=function(acc) local gate, up = split(acc, 1, {512, 512}) return silu(gate) * up end"
        self.assertEqual(self.source("gemm", swiglu).count("__global__"), 1)

    def test_hooks_and_row_reductions_cost_no_further_kernel(self):
        self.assertEqual(self.source("fuse", *NORM).count("__global__"), 1)
        for op in "gemm", "conv.forward":
            self.assertEqual(*(self.source(op, *more).count("__global__") for more in ([], [EPILOGUE])))
