-- gemm on sm_90, for halves. Blocks stay resident and take job after job. One thread has the copy engine fill the
-- stages, and so runs into the next job while the warpgroups that multiply are still storing the last.
local block = require "lib.block"
local cuda = require "lib.template"
local precision = require "lib.gemm.precision"
local shelf = require "lib.fuse.shelf"
local warpgroup = require "lib.gemm.warpgroup"

local KERNEL = cuda [[
    ${notes}
    constexpr u32 tile_m = ${c.tile_m}, tile_n = ${c.tile_n}, tile_k = 64, stages = ${c.stages}, cluster = ${c.cluster};
    constexpr u32 consumers = 128 * ${s.groups}, slabs = ${s.slabs};  // of 64 rows, for each warpgroup
    constexpr bool in_turn = ${s.in_turn}, across_k = ${across_k};
    constexpr u32 row_bytes = 128, a_bytes = tile_m * row_bytes, stage_bytes = a_bytes + tile_n * row_bytes;
    constexpr u32 boxes = ${boxes}, box_bytes = tile_n * row_bytes / boxes;  // in which b comes
    using Work = Job<cluster * tile_m, tile_n, tile_k>;

    char* const a_tile = shared_memory();
    char* const b_tile = a_tile + a_bytes;
    auto shelf_of = [&](u32 warp, u32 slab) {
        return a_tile + stages * stage_bytes + (warp * slabs + slab) * ${s.shelf.bytes};
    };
    Feed<stages, stage_bytes, in_turn ? 128 : consumers, cluster> feed(shelf_of(consumers / 32, 0));
    Barrier* const turns = feed.empty + stages;
    if (in_turn && threadIdx.x < 2) turns[threadIdx.x].init(128);
    feed.open();
    let_next_start();

    const u32 first_job = blockIdx.x / cluster, job_step = gridDim.x / cluster, own_row = blockIdx.x % cluster * tile_m;
    const u32 warp = uniform_warp();
    if (warp >= consumers / 32) {
        ${s.give}
        if (threadIdx.x != consumers) return;
        const Sharers<cluster> same_columns;
        #pragma unroll 1
        for (u32 number = first_job; number < u32(jobs); number += job_step) {
            const Work job(number, M, split_k);
            #pragma unroll 1
            for (u32 tile = 0; tile < job.tiles; tile++) feed.produce([&](u32 stage, Barrier& full) {
                const u32 k = (job.first + tile) * tile_k;
                Sharers<1>().box(0, full, a_tile + stage, a_map, job.batch, job.row + own_row, k);
                #pragma unroll
                for (u32 box = 0; box < boxes; box++) {
                    const u32 n = job.column + box * (tile_n / boxes);
                    same_columns.box(box, full, b_tile + stage + box * box_bytes, b_map, job.batch, across_k ? k : n,
                                     across_k ? n : k);
                }
            });
        }
        return feed.finish();
    }

    ${s.take}
    const u32 group = warp / 4, group_row = in_turn ? 0 : group * slabs * 64;
    #pragma unroll 1
    for (u32 number = first_job, count = 0; number < u32(jobs); number += job_step, count++) {
        const Work job(number, M, split_k);
        if (in_turn && count % 2 != group) {
            feed.skip(job.tiles);
            continue;
        }
        const u32 first_row_of_a = job.row + own_row + group_row, split = job.split, sums_column = job.column;
        auto rows_of = [&](u32 slab) {
            return [&, slab](u32 row) -> i64 {
                row += first_row_of_a + 64 * slab + 16 * (warp % 4);
                return row < M ? i64(job.batch) * M + row : i64(B) * M;
            };
        };
        #pragma unroll
        for (u32 slab = 0; slab < slabs; slab++) {
            const auto place_row = rows_of(slab);
            const Fragments<16, tile_n, ${s.run}> sums;
            char* const shelf = shelf_of(warp, slab);
            ${stock}
        }

        // The other group must have taken all its stages: a wait cannot tell one lap from the next but one.
        if (in_turn && count > 0) turns[group].wait((count - 1) / 2 % 2);

        // Multiply. A stage is free once the products of the next are under way.
        Fragments<16, tile_n, 2> of_slab[slabs];
        auto pin_sums = [&] {
            #pragma unroll
            for (u32 slab = 0; slab < slabs; slab++) pin(of_slab[slab].sums[0]);
        };
        pin_sums();
        #pragma unroll 1
        for (u32 tile = 0; tile < job.tiles; tile++) {
            const u32 stage = feed.acquire();
            char* const rows = a_tile + stage + group_row * row_bytes;
            if constexpr (${rewrites}) {
                const i64 first_row = i64(job.batch) * M + first_row_of_a;
                const u32 first_k = (job.first + tile) * tile_k;
                ${rewrite}
                fence_async();
                group ? sync_threads<2, 128>() : sync_threads<1, 128>();
            }
            const u64 of_a = describe_tile<row_bytes>(rows);
            const u64 of_b = describe_tile<row_bytes, across_k ? box_bytes : 16>(b_tile + stage);
            wgmma_continue();
            #pragma unroll
            for (u32 step = 0; step < 4; step++) {
                #pragma unroll
                for (u32 slab = 0; slab < slabs; slab++)
                    ${wgmma}<false, across_k>(of_slab[slab].sums[0], of_a + slab * 64 * row_bytes / 16 + 2 * step,
                                              of_b + (across_k ? row_bytes : 2) * step);
            }
            wgmma_overlap();
            if (tile > 0) feed.release();
        }
        if (in_turn) turns[1 - group].arrive();
        wgmma_end(of_slab[0].sums[0]);
        pin_sums();
        feed.release();

        #pragma unroll
        for (u32 slab = 0; slab < slabs; slab++) {
            const auto place_row = rows_of(slab);
            char* const shelf = shelf_of(warp, slab);
            const auto sums = widen_runs<true>(of_slab[slab]);
            ${write}
        }
    }
]]

local TILE_K, ROW_BYTES, MOST_SUMS = 64, 128, 128
local LOADER_REGISTERS, SPARE_REGISTERS = 40, 64

---@type GemmEngine
return {
    derive = function(p, c, a_align)
        local objection = warpgroup.objection(p.target, precision.unit(p), math.min(a_align, p.tensors.b.align))
        if objection then return nil, objection end
        if p.dtype == "f32" then return nil, "wgmma takes f16 and bf16" end
        if p.K == 0 or c.stages < 3 then return nil, "wgmma needs a term and three stages" end
        if p.b_layout == "kn" and c.tile_n < 64 * c.cluster then return nil, "a block loads 64 columns of a [K,N]" end
        local groups = c.groups == "one" and 1 or 2
        local slabs = c.tile_m // warpgroup.ROWS // (c.groups == "together" and 2 or 1)
        if slabs == 0 or slabs > 2 then return nil, "a warpgroup takes 64 or 128 rows" end
        local sums = slabs * c.tile_n // 2
        if sums > MOST_SUMS then return nil, "it needs too many registers" end

        local s = {
            tile_k = TILE_K, cluster = c.cluster, persistent = true, groups = groups, slabs = slabs,
            in_turn = c.groups == "in_turn", run = c.tile_n >= 32 and 8 or 2, give = {}, take = {},
            rewritten = slabs * warpgroup.ROWS, rewriters = warpgroup.THREADS,
            threads = groups * warpgroup.THREADS + 32, registers = sums + SPARE_REGISTERS,
            shared = c.stages * ((c.tile_m + c.tile_n) * ROW_BYTES + 16) + 16,
        }
        if s.shared > p.target.shared_per_block then return nil, "it needs too much shared memory" end
        s.resident = math.min(block.resident(p.target, s), 2)
        if s.resident == 0 then
            s.threads, s.resident = 3 * warpgroup.THREADS, 1
            s.give, s.take, s.registers = warpgroup.hand_over(2, LOADER_REGISTERS)
        end
        s.ahead = p.fusion.epilogue:ahead(s.run, s.registers - sums - 56)
        local shelves = groups * warpgroup.THREADS // 32 * slabs
        local room = block.spare_bytes(p.target, s, s.resident) // shelves
        s.shelf = shelf.fit(p.fusion.epilogue, s.run, c.tile_n // 2 // s.run, room)
        s.shared = s.shared + shelves * s.shelf.bytes
        return s
    end,

    wave = function(p, c, s, tiles, blocks)
        -- One tile of one block keeps the tensor cores, shared memory and L2 busy for so long.
        local arithmetic = 2 * c.tile_m * c.tile_n * TILE_K / p.target.flops_per_cycle[p.dtype]
        local shared = c.tile_m // 64 * (64 + c.tile_n) + c.tile_m + c.tile_n
        local loads = (math.min(c.tile_m, p.M) + c.tile_n / c.cluster) * ROW_BYTES / 48
        local rewrite = rawget(c, "rewrite") == "tile" and 4 * c.tile_m or 0
        local busy = block.overlapped(arithmetic, 0.8 * shared, loads) + rewrite
        local multiplying = tiles * block.overlapped(blocks * busy, 1800 / (c.stages - 1))

        local per_sum = 0.05 + 0.02 * #p.fusion.traced.epilogue.graph.nodes + 0.15 * s.shelf.lacking
        local finishing = 1000 + c.tile_m * c.tile_n * per_sum
        local hidden = (s.in_turn or blocks > 1) and 0.7 * math.min(finishing, multiplying) or 0
        return multiplying + blocks * (finishing - hidden)
    end,

    body = function(plan, c, holes)
        local across_k = plan.p.b_layout == "kn"
        holes.across_k, holes.boxes = across_k, across_k and c.tile_n // 64 or c.cluster
        holes.wgmma = ("wgmma_%s_n%d"):format(plan.p.dtype, c.tile_n)
        for name, rows in pairs { a = c.tile_m, b = across_k and TILE_K or c.tile_n // c.cluster } do
            local of = holes[name]
            plan:tensor_map(name .. "_map", {
                of = of.name, shape = of.shape, strides = of.strides, box = { 1, rows, TILE_K }, swizzle = ROW_BYTES,
            })
        end
        plan:include(require "lib.gemm.tile")
        plan:include(require "lib.gemm.feed")
        return KERNEL(holes)
    end,
}
