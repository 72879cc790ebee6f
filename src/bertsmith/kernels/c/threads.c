#include "threads.h"

#include <stdatomic.h>

#include "multiply.h"

static GompParallel *gomp_parallel;
static KmpcForkCall *kmpc_fork_call;

void share_threads(GompParallel *gomp, KmpcForkCall *kmpc) {
    gomp_parallel = gomp;
    kmpc_fork_call = kmpc;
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
    char *memory = allocate(queue->scratch_bytes);
    if (!memory)
        return;
    Scratch scratch = {memory};
    unsigned mode = flush_denormals();
    start_multiplying();
    for (Index number = queue->next++; number < queue->tasks; number = queue->next++)
        queue->task(queue->job, number, scratch);
    stop_multiplying();
    restore_denormals(mode);
    release(memory);
}

static void work_for_kmpc(int32_t *global_thread, int32_t *team_thread, void *queue) {
    (void)global_thread;
    (void)team_thread;
    work(queue);
}

// The ident_t of LLVM's kmp.h, which tells its tools where in a program a parallel region is.
static const struct {
    int32_t numbers[4];
    const char *source;
} LOCATION = {{0, 2, 0, 0}, ";unknown;unknown;0;0;;"};

Status run_tasks(Index threads, Index tasks, Task *task, const void *job, Index scratch_bytes) {
    Queue queue = {task, job, tasks, scratch_bytes, 0};
    // The whole team or none of it: for a smaller one, GCC's OpenMP would end threads and later start them again.
    bool is_shared = threads > 1 && tasks > 1;
    if (is_shared && gomp_parallel)
        gomp_parallel(work, &queue, threads, 0);
    else if (is_shared && kmpc_fork_call)
        kmpc_fork_call(&LOCATION, 1, work_for_kmpc, &queue);  // its team is that of torch.set_num_threads
    else
        work(&queue);
    return queue.next >= tasks ? DONE : NO_MEMORY;
}
