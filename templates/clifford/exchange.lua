-- Sums over the blocks of a cluster, again and again, for sm_90. sync_cluster() would also wait for every store to
-- global memory that is under way.
local cuda = require "lib.template"

local EXCHANGE = cuda [[
    // Two mailboxes take turns. A block can be one round ahead of another but not two, provided that its own
    // threads synchronise between rounds. Every thread of the cluster makes the Exchange.
    template <u32 blocks, u32 count> struct Exchange {
        static_assert(blocks <= 32 && count <= 32);
        Barrier* arrived;
        f32 (*mail)[blocks][count];
        u32 round = 0;

        __device__ __forceinline__ Exchange(void* memory)
            : arrived((Barrier*)memory), mail((decltype(mail))(arrived + 2)) {
            if (threadIdx.x < 2) arrived[threadIdx.x].init(1);
            publish_barriers();
        }

        // From sums that are the same throughout each block, to their totals in the order of the ranks.
        __device__ __forceinline__ void total(f32 (&sums)[count]) {
            const u32 box = round % 2;
            if (threadIdx.x == 0) arrive_expect_tx(arrived[box], sizeof mail[box]);
            #pragma unroll
            for (u32 i = 0; i < count; i++)
                if (threadIdx.x < blocks)
                    send_word(arrived[box], &mail[box][cluster_rank()][i], bit_cast<u32>(sums[i]), threadIdx.x);
            arrived[box].wait(round++ / 2 % 2);
            f32 own = 0;
            #pragma unroll
            for (u32 rank = 0; rank < blocks; rank++) own += mail[box][rank][threadIdx.x % 32 % count];
            #pragma unroll
            for (u32 i = 0; i < count; i++) sums[i] = warp_shuffle(own, i);
        }
    };
]]

return EXCHANGE
