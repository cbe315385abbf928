/* Runs several layers depth first: a few rows of each at a time, through line buffers in scratch, so that the tensors
 * between them never exist whole. A link runs when the one after it lacks rows.
 *
 * Each worker takes a strip of the last link's rows, and computes again the few rows above it that the strip needs.
 * schedule/chains.py follows the same schedule to size the buffers.
 */
#ifndef NK_CHAIN_H
#define NK_CHAIN_H

#include "steps.h"

#define NK_MAX_LINKS 32

/* Output row y reads `reach` rows from y * stride - pad. `line` counts from 1; 0 marks an operand that is whole. */
typedef struct {
    short line, stride, pad, reach;
} nk_use;

typedef struct {
    void (*kernel)(const nk_task *task);
    short height, chunk, unit; /* rows in all and at a time; a task starts at a multiple of `unit` */
    nk_place operand[NK_OPERANDS];
    nk_use use[NK_OPERANDS];
} nk_link;

typedef struct {
    size_t offset, row_bytes;
    int capacity;
    uint32_t writers, readers; /* a bit for each link */
} nk_line;

struct nk_chain {
    const nk_link *links;
    const nk_line *lines;
    int count;
    size_t line_bytes; /* the kernels' own scratch follows */
};

#define NK_EACH_LINK(index, bits) \
    for (int index = 0; index < NK_MAX_LINKS && (bits) >> index; index++) if ((bits) >> index & 1)

/* The first row of a line buffer that its readers will still need. */
static int nk_oldest_row(const nk_chain *chain, const int next[], int line) {
    int oldest = INT32_MAX;
    NK_EACH_LINK(reader, chain->lines[line - 1].readers) {
        for (int operand = 1; operand < NK_OPERANDS; operand++) {
            const nk_use *use = &chain->links[reader].use[operand];
            if (use->line == line) oldest = NK_MIN(oldest, next[reader] * use->stride - use->pad);
        }
    }
    return NK_MAX(oldest, 0);
}

static int nk_chunk_end(const nk_link *link, int row) {
    return NK_MIN((row / link->chunk + 1) * link->chunk, link->height);
}

/* A link that must run before this one's next chunk can, or -1. */
static int nk_awaited(const nk_chain *chain, const int next[], int index) {
    const nk_link *link = &chain->links[index];
    for (int operand = 1; operand < NK_OPERANDS; operand++) {
        const nk_use *use = &link->use[operand];
        if (!use->line) continue;
        const int wanted = (nk_chunk_end(link, next[index]) - 1) * use->stride - use->pad + use->reach;
        NK_EACH_LINK(writer, chain->lines[use->line - 1].writers) {
            if (writer < index && next[writer] < NK_MIN(wanted, chain->links[writer].height)) return writer;
        }
    }
    return -1;
}

/* Moves the rows that are still needed to the start of a line buffer, and returns the first of them. */
static int nk_slide(const nk_chain *chain, const int next[], int line, int first, char *scratch) {
    const nk_line *buffer = &chain->lines[line - 1];
    int oldest = nk_oldest_row(chain, next, line), newest = 0;
    NK_EACH_LINK(writer, buffer->writers) {
        oldest = NK_MIN(oldest, next[writer]);
        newest = NK_MAX(newest, next[writer]);
    }
    char *const start = scratch + buffer->offset;
    memmove(start, start + (size_t)(oldest - first) * buffer->row_bytes, (size_t)(newest - oldest) * buffer->row_bytes);
    return oldest;
}

static void nk_run_chain(const nk_chain *chain, const nk_memory *memory, const nk_task *strip) {
    const int sink = chain->count - 1, chunk = chain->links[sink].chunk;
    const nk_range chunks = nk_share(strip, NK_CEIL_DIV(chain->links[sink].height, chunk), 0);
    const int end = NK_MIN(chunks.last * chunk, chain->links[sink].height);
    /* The next row that each link computes, and the row at the start of each line buffer. */
    int next[NK_MAX_LINKS], first[NK_MAX_LINKS + 1];
    for (int index = 0; index <= sink; index++) next[index] = first[index + 1] = INT16_MAX;
    next[sink] = chunks.first * chunk;
    for (int index = sink - 1; index >= 0; index--) {
        const nk_link *link = &chain->links[index];
        const int line = link->use[0].line;
        next[index] = NK_MIN(nk_oldest_row(chain, next, line), link->height) / link->unit * link->unit;
        first[line] = NK_MIN(first[line], next[index]);
    }

    while (next[sink] < end) {
        int index = sink;
        for (int awaited; (awaited = nk_awaited(chain, next, index)) >= 0;) index = awaited;
        const nk_link *link = &chain->links[index];
        const int top = next[index], written = link->use[0].line;
        nk_task task = {{NULL}, strip->scratch + chain->line_bytes, 0, 1, top, nk_chunk_end(link, top), 0};
        if (written && task.bottom - first[written] > chain->lines[written - 1].capacity)
            first[written] = nk_slide(chain, next, written, first[written], strip->scratch);
        for (int operand = 0; operand < NK_OPERANDS; operand++) {
            const int line = link->use[operand].line;
            if (!line) {
                task.operand[operand] = nk_address(memory, &link->operand[operand]);
                continue;
            }
            /* Where row 0 would be, so that kernels need not know that the rows around theirs are absent. */
            const nk_line *buffer = &chain->lines[line - 1];
            const uintptr_t start = (uintptr_t)strip->scratch + buffer->offset + link->operand[operand].offset;
            task.operand[operand] = (char *)(start - (size_t)first[line] * buffer->row_bytes);
        }
        link->kernel(&task);
        next[index] = task.bottom;
    }
}

#endif
