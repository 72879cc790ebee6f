#include "threads.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "multiply.h"

static RunOnThreads *run_on_threads;

void share_threads(RunOnThreads *run) {
    run_on_threads = run;
}

typedef struct {
    Task *task;
    const void *job;
    Index tasks;
    Index scratch_bytes;
    _Atomic Index next;
} Queue;

// On many x86 processors, arithmetic on denormal numbers is a hundred times as slow. Softmax makes many of them.
#ifdef __SSE2__
#include <pmmintrin.h>

static unsigned flush_denormals(void) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    return mode;
}

static void restore_denormals(unsigned mode) {
    _mm_setcsr(mode);
}
#else
static unsigned flush_denormals(void) {
    return 0;
}

static void restore_denormals(unsigned mode) {
    (void)mode;
}
#endif

static void work(void *argument) {
    Queue *queue = argument;
    char *memory = malloc(queue->scratch_bytes + 64);
    if (!memory)
        return;
    Scratch scratch = {memory + (-(uintptr_t)memory & 63)};
    unsigned mode = flush_denormals();
    start_multiplying();
    for (Index number = queue->next++; number < queue->tasks; number = queue->next++)
        queue->task(queue->job, number, scratch);
    stop_multiplying();
    restore_denormals(mode);
    free(memory);
}

Status run_tasks(Index threads, Index tasks, Task *task, const void *job, Index scratch_bytes) {
    Queue queue = {task, job, tasks, scratch_bytes, 0};
    // The whole team or none of it: for a smaller one, GCC's OpenMP would end threads and later start them again.
    if (run_on_threads && threads > 1 && tasks > 1)
        run_on_threads(work, &queue, threads, 0);
    else
        work(&queue);
    return queue.next >= tasks ? DONE : NO_MEMORY;
}
