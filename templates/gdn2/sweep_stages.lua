-- The ring of stages in which a sweep's feeders leave each chunk for the warps that hold the state.
local cuda = require "lib.template"

return cuda [[
    constexpr int warps = ${warps}, columns = ${columns}, feeders = ${feeders}, stages = ${stages};
    constexpr int width = warps * columns, slices = ceil_div(V, width);
    constexpr int tall = columns / 16, run = 2 * tall;  // a warp's Blocks, and a lane's neighbouring columns

    // A chunk's rows of a tensor, for the block's columns. The lanes of a quad read rows that lie side by side.
    struct Slab {
        char rows[4][4][2 * (width + columns)];

        __device__ __forceinline__ void fill(const Rows<const dtype>& tensor, int first, int length, int slice) {
            constexpr u32 across = width / 8;
            const u32 place = threadIdx.x % across * 8, v = slice * width + place;
            const auto pieces = tensor.from(v);
            #pragma unroll
            for (u32 pass = 0; pass < across / 2; pass++) {
                const u32 t = pass * (32 / across) | threadIdx.x % 32 / across;
                const bool real = first + t < length && (V % width == 0 || v < V);
                copy_async<16>(rows[t % 4][t / 4] + 2 * place, pieces[first + t], real);
            }
        }
        // Columns by tokens. Row r of Block m is column 2 * m + r of the lane's run.
        __device__ __forceinline__ void read(Block (&blocks)[tall]) const {
            const int byte = 2 * (threadIdx.x / 32 * columns + threadIdx.x % 32 / 4 * run);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                const auto words = load<Vector<u32, tall>>(rows[i][threadIdx.x % 4] + byte);
                #pragma unroll
                for (int j = 0; j < run; j++) blocks[j / 2].at(j % 2, i) = unpack(words[j / 2], j % 2);
            }
        }
    };

    struct Stage {
        Record record;
        Slab ${slabs};
    };

    struct Relay {
        Stage ring[stages];
        char work[${work_bytes}];
        Barrier full[stages], empty[stages];
        static_assert(feeders <= stages, "or one of them could be two laps ahead");

        __device__ __forceinline__ void open() {
            if (threadIdx.x < stages) full[threadIdx.x].init(64), empty[threadIdx.x].init(32 * warps);
            sync_block();
        }

        // Calls before(n), and fill(n, stage, barrier) once the stage is free, for this feeder's share of the chunks.
        template <class Before, class Fill> __device__ __forceinline__ void feed(int chunks, Before before, Fill fill) {
            for (u32 n = threadIdx.x / 32 - warps; n < chunks; n += feeders) {
                before(n);
                empty[n % stages].wait(n / stages % 2 ^ 1);
                fill(n, ring[n % stages], full[n % stages]);
                full[n % stages].arrive_after_copies();
                full[n % stages].arrive();
            }
            copy_commit();
            copy_wait<0>();
        }

        template <class Use> __device__ __forceinline__ void drain(int chunks, Use use) {
            for (int n = 0, stage = 0, lap = 0; n < chunks; n++) {
                full[stage].wait(lap);
                use(n, ring[stage]);
                empty[stage].arrive();
                if (++stage == stages) stage = 0, lap ^= 1;
            }
        }
    };
    static_assert(sizeof(Relay) == ${shared});
]]
