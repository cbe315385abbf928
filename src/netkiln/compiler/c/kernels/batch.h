/* Runs a step's function on each item of a batch. The loops' strides count bytes, and their walkers are the operands.
 * No item may read what another writes. Workers take whole items, and share each of those that are left over.
 */
#ifndef NK_BATCH_H
#define NK_BATCH_H

#include "loops.h"

typedef struct {
    void (*kernel)(const nk_task *task);
    nk_loops loops;
} nk_batch_layer;

NK_INLINE void nk_batch(const nk_batch_layer *l, const nk_task *task) {
    const int whole = l->loops.rows - l->loops.rows % task->workers;
    for (int shared = 0; shared < 2; shared++) {
        NK_EACH_UNIT(at, &l->loops, shared ? (nk_range){whole, l->loops.rows} : nk_share(task, whole, 0)) {
            nk_task one = *task;
            one.item = at.units.first;
            if (!shared) one.worker = 0, one.workers = 1;
            for (int i = 0; i < NK_OPERANDS; i++)
                if (one.operand[i]) one.operand[i] += at.offset[i];
            l->kernel(&one);
        }
    }
}

#endif
