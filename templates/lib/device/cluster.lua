-- Thread block clusters and their distributed shared memory. They need sm_90.
--
-- A block names a place in a peer's shared memory by the same place in its own. It may do so only from the first
-- sync_cluster() or publish_barriers() after the peer has set it up, and only while the peer is certain to be running.
local cuda = require "lib.template"

---@type Primitive[]
return {
    {
        names = "cluster_rank sync_cluster",
        ptx = cuda [[
            __device__ __forceinline__ u32 cluster_rank() {
                u32 rank;
                asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
                return rank;
            }
            // For every thread of the cluster.
            __device__ __forceinline__ void sync_cluster() {
                asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
            }
        ]],
        plain = cuda [[
            inline u32 cluster_rank() { return sim::self->block - sim::self->block->cluster; }
            inline void sync_cluster() { sim::sync_cluster(); }
        ]],
    },
    {
        names = "publish_barriers",
        ptx = cuda [[
            // A sync_block, after which the cluster also sees each Barrier::init. sync_cluster has a device-wide fence.
            __device__ __forceinline__ void publish_barriers() {
                asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;" ::: "memory");
                sync_block();
                asm volatile("barrier.cluster.wait;" ::: "memory");
            }
        ]],
        plain = cuda "inline void publish_barriers() { sim::sync_cluster(); }",
    },
    {
        names = "place_in leave_cluster",
        ptx = cuda [[
            // A peer's shared memory, for ordinary loads.
            template <class T> __device__ __forceinline__ const T* place_in(const T* own, u32 rank) {
                asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
                return own;
            }
            // Keeps a block's memory there until its peers have read it. Unlike sync_cluster, it waits for no store.
            __device__ __forceinline__ void leave_cluster() {
                asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
            }
        ]],
        plain = cuda [[
            template <class T> const T* place_in(const T* own, u32 rank) { return sim::in_peer(own, rank); }
            inline void leave_cluster() { sim::sync_cluster(); }
        ]],
    },
    {
        names = "arrive_expect_tx",
        ptx = cuda [[
            // Arrives, and holds the phase open until so many more bytes have come by TMA or send_word. They may come
            // first.
            __device__ __forceinline__ void arrive_expect_tx(Barrier& barrier, u32 bytes) {
                asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                             :: "r"(shared_address(&barrier)), "r"(bytes) : "memory");
            }
        ]],
        plain = cuda [[
            inline void arrive_expect_tx(Barrier& barrier, u32 bytes) { barrier.bytes += bytes, barrier.arrive(); }
        ]],
    },
    {
        names = "plain_deliver",
        plain = cuda [[
            // Starts a copy into each of the blocks. `write` fills in what it carries, which starts as zeros.
            template <class Write> void plain_deliver(Barrier& barrier, void* to, u32 bytes, u32 blocks, Write write) {
                sim::check_shared("a copy", (char*)to + bytes - 1, 1);
                for (u32 rank = 0; blocks >> rank; rank++) {
                    if (!(blocks >> rank & 1)) continue;
                    Barrier* const theirs = sim::in_peer(&barrier, rank);
                    sim::check_no_reads(sim::self->block->cluster[rank], sim::in_peer(to, rank), bytes);
                    write(sim::start_own_copy(sim::in_peer(to, rank), bytes, theirs));
                    theirs->bytes -= bytes;
                    theirs->settle();
                }
            }
        ]],
    },
    {
        names = "arrive_in send_word",
        ptx = cuda [[
            __device__ __forceinline__ u32 address_in(const void* own, u32 rank) {
                u32 theirs;
                asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(shared_address(own)), "r"(rank));
                return theirs;
            }
            __device__ __forceinline__ void arrive_in(Barrier& barrier, u32 rank) {
                asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
                             :: "r"(address_in(&barrier, rank)) : "memory");
            }
            // Starts a copy of 4 bytes from a register into a block of the cluster.
            __device__ __forceinline__ void send_word(Barrier& barrier, void* to, u32 word, u32 rank) {
                asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                             :: "r"(address_in(to, rank)), "r"(word), "r"(address_in(&barrier, rank)) : "memory");
            }
        ]],
        plain = cuda [[
            inline void arrive_in(Barrier& barrier, u32 rank) { sim::in_peer(&barrier, rank)->arrive(); }
            inline void send_word(Barrier& barrier, void* to, u32 word, u32 rank) {
                sim::check_shared("send_word", to, 4);
                plain_deliver(barrier, to, 4, 1u << rank, [=](char* bytes) { memcpy(bytes, &word, 4); });
            }
        ]],
    },
}
