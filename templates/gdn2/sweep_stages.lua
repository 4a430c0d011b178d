-- The pipeline in which a sweep's producer warps (`feeders`) leave each chunk for the consumers, which hold the state.
local cuda = require "lib.template"

local SWEEP_STAGES = cuda [[
    constexpr int warps = ${warps}, columns = ${columns}, feeders = ${feeders}, stages = ${stages};
    constexpr int width = warps * columns, widest = ${widest};  // columns of a block, and of any state
    constexpr int tall = columns / 16, vec = 2 * tall;  // a warp's Blocks, and a lane's neighbouring columns

    // A chunk's rows of a tensor, for the block's columns. The lanes of a quad read rows that lie side by side.
    template <class Element> struct Slab {
        static constexpr u32 each = 16 / sizeof(Element);
        char rows[4][4][sizeof(Element) * (width + (each == 8 ? columns : 8))];

        __device__ __forceinline__ void fill(const Rows<const Element>& tensor, int first, int length, int slice) {
            constexpr u32 across = lesser(width / each, 32);
            #pragma unroll
            for (u32 part = 0; part < width; part += across * each) {
                const u32 place = part + threadIdx.x % across * each, v = slice * width + place;
                const auto pieces = tensor.from(v);
                #pragma unroll
                for (u32 pass = 0; pass < across / 2; pass++) {
                    const u32 t = pass * (32 / across) | threadIdx.x % 32 / across;
                    const bool real = first + t < length && ((widest == V && V % width == 0) || v < V);
                    copy_async<16>(rows[t % 4][t / 4] + sizeof(Element) * place, pieces[first + t], real);
                }
            }
        }
        // Columns by tokens. Row r of Block m is column 2 * m + r of the lane's vector.
        __device__ __forceinline__ void read(Block (&blocks)[tall]) const {
            const int byte = sizeof(Element) * (threadIdx.x / 32 * columns + threadIdx.x % 32 / 4 * vec);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                Packed<Element, vec> x;
                x.read(rows[i][threadIdx.x % 4] + byte);
                #pragma unroll
                for (int j = 0; j < vec; j++) blocks[j / 2].at(j % 2, i) = x[j];
            }
        }
    };

    struct Stage {
        Record record;
        Slab<dtype> ${slabs};
        ${write_slab}

        __device__ __forceinline__ void read_writes(Block (&blocks)[tall]) const { ${writes}.read(blocks); }
    };

    // Each lane of a producer warp arrives for its copies once it has started them, and here for its plain stores.
    struct WarpArrival : CopyArrival<64> {
        static __device__ __forceinline__ void commit(Barrier& full) { full.arrive(); }
    };

    struct SharedStorage {
        Stage ring[stages];
        ${stagings}
        Barrier barriers[2 * stages];
        bool called_back;
    };
    static_assert(sizeof(SharedStorage) == ${shared});

    // Chunks pass through a Pipeline, whose producer warps take them in turn. Every thread makes it.
    struct Chunks {
        static_assert(feeders <= stages, "or one of them could be two phases ahead");
        SharedStorage& shared = *(SharedStorage*)shared_memory();
        Pipeline<stages, 1, WarpArrival> pipeline{shared.barriers, 32 * warps};  // whose offsets count stages

        __device__ __forceinline__ Chunks() {
            if (threadIdx.x == 0) shared.called_back = false;
            sync_block();
        }

        // Whether any thread wants the chunks to pass a second time. Every thread calls it, once.
        __device__ __forceinline__ bool again(bool wanted) {
            if (wanted) shared.called_back = true;
            sync_threads<1, 32 * (warps + feeders)>();
            return shared.called_back;
        }

        // Calls fill(n, stage, barrier) once the stage is free, for this warp's share of the chunks. So many have
        // `passed` already.
        template <class Fill> __device__ __forceinline__ void produce(u32 passed, int chunks, Fill fill) {
            for (u32 n = uniform_warp() - warps; n < chunks; n += feeders) {
                pipeline.seek(passed + n);
                pipeline.produce([&](u32 stage, Barrier& full) { fill(n, shared.ring[stage], full); });
            }
            pipeline.producer_tail();
        }

        template <class Use> __device__ __forceinline__ void consume(u32 passed, int chunks, Use use) {
            pipeline.seek(passed);
            for (int n = 0; n < chunks; n++, pipeline.advance()) {
                pipeline.full[pipeline.stage].wait(pipeline.phase);
                use(n, shared.ring[pipeline.stage]);
                pipeline.empty[pipeline.stage].arrive();  // by every lane: to elect one lengthens this loop by 8%
            }
        }
    };
]]

return SWEEP_STAGES
