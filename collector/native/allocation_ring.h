/* Writes to the ring of allocations, which follows the lanes of a client's shared memory.
 *
 * vocabulary/allocations.py says what the events mean. Any thread may write, and takes no lock.
 */
#ifndef COLLECTOR_ALLOCATION_RING_H
#define COLLECTOR_ALLOCATION_RING_H

#include "ring.h"

typedef struct {
    int64_t time_ns, address, size_bytes, span, step;
    int32_t site, owner, label;
    int16_t device;
    uint8_t event, category;
    uint64_t stamp;
} collector_allocation;

enum {
    COLLECTOR_ALLOCATED = 1,
    COLLECTOR_FREED,
    COLLECTOR_IDENTIFIED,
    COLLECTOR_GUESSED,
    COLLECTOR_FAILED,
    COLLECTOR_RESERVED,
    COLLECTOR_STEP_ENDED,
    COLLECTOR_SAMPLED,
    COLLECTOR_BATCH,
    COLLECTOR_MISSED
};
enum {
    COLLECTOR_OTHER,
    COLLECTOR_PARAMETERS,
    COLLECTOR_GRADIENTS,
    COLLECTOR_OPTIMIZER_STATE,
    COLLECTOR_ACTIVATIONS,
    COLLECTOR_BATCHES
};
enum { COLLECTOR_RING_HEAD = 0, COLLECTOR_RING_TAIL = 8, COLLECTOR_RING_DROPPED = 16 }; /* words */

typedef struct {
    uint64_t *words;
    collector_allocation *records;
    uint64_t slots;
} collector_allocation_ring;

static inline void collector_allocation_ring_init(collector_allocation_ring *ring, void *memory,
                                                  const collector_geometry *g, uint64_t slots) {
    unsigned char *at = (unsigned char *)memory + g->lanes * collector_lane_bytes(g);
    ring->words = (uint64_t *)(void *)at;
    ring->records = (collector_allocation *)(void *)(at + COLLECTOR_HEADER_BYTES);
    ring->slots = slots;
}

/* If the ring is full, the record is counted as dropped. */
static inline void collector_write_allocation(collector_allocation_ring *ring,
                                              const collector_allocation *record) {
    uint64_t *head = &ring->words[COLLECTOR_RING_HEAD];
    uint64_t position = __atomic_load_n(head, __ATOMIC_RELAXED);
    do {
        if (position >= __atomic_load_n(&ring->words[COLLECTOR_RING_TAIL], __ATOMIC_ACQUIRE) + ring->slots) {
            __atomic_fetch_add(&ring->words[COLLECTOR_RING_DROPPED], 1, __ATOMIC_RELAXED);
            return;
        }
    } while (!__atomic_compare_exchange_n(head, &position, position + 1, 1, __ATOMIC_RELAXED,
                                          __ATOMIC_RELAXED));
    collector_allocation *slot = &ring->records[position & (ring->slots - 1)];
    memcpy(slot, record, offsetof(collector_allocation, stamp));
    __atomic_store_n(&slot->stamp, position + 1, __ATOMIC_RELEASE);
    __builtin_prefetch(slot + 4, 1);
}

#endif
