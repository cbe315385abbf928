/* A model is a table of steps. Each names a kernel, specialised for its layer, and where its operands are. */
#ifndef NK_STEPS_H
#define NK_STEPS_H

#include "base.h"

/* Defines a step's function: `kernel` with the constants that follow, the fields of its layer's struct. */
#define NK_KERNEL(function, kernel, type, ...)   \
    static void function(const nk_task *task) {  \
        static const type layer = {__VA_ARGS__}; \
        kernel(&layer, task);                    \
    }

typedef enum { NK_NOWHERE, NK_ARENA, NK_WEIGHTS, NK_INPUT, NK_OUTPUT, NK_LINE } nk_space;

typedef struct {
    uint16_t space, port;
    size_t offset; /* bytes */
} nk_place;

typedef struct {
    char *arena, *scratch;
    size_t scratch_bytes; /* per worker */
    const unsigned char *weights;
    const void *const *inputs;
    void *const *outputs;
} nk_memory;

typedef struct nk_chain nk_chain;

/* A kernel and its operands, or a chain of them from chain.h. */
typedef struct {
    int parallel;
    void (*kernel)(const nk_task *task);
    nk_place operand[NK_OPERANDS];
    void (*run_chain)(const nk_chain *chain, const nk_memory *memory, const nk_task *strip);
    const nk_chain *chain;
} nk_step;

typedef struct {
    const nk_step *step;
    const nk_memory *memory;
    int workers;
} nk_job;

static char *nk_address(const nk_memory *memory, const nk_place *place) {
    if (place->space == NK_NOWHERE) return NULL;
    const void *base = place->space == NK_ARENA ? (const void *)memory->arena
                     : place->space == NK_WEIGHTS ? (const void *)memory->weights
                     : place->space == NK_INPUT ? memory->inputs[place->port] : memory->outputs[place->port];
    return (char *)(uintptr_t)base + place->offset;
}

static void nk_work(void *argument, int worker) {
    const nk_job *job = (const nk_job *)argument;
    const nk_memory *memory = job->memory;
    nk_task task = {{NULL}, memory->scratch + (size_t)worker * memory->scratch_bytes, worker, job->workers, 0, 0, 0};
    for (int i = 0; i < NK_OPERANDS; i++) task.operand[i] = nk_address(memory, &job->step->operand[i]);
    if (job->step->chain) job->step->run_chain(job->step->chain, memory, &task);
    else job->step->kernel(&task);
}

#endif
