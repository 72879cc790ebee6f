// Running numbered tasks on PyTorch's own threads.
#pragma once

#include "vector.h"

// Memory that starts a cache line, or NULL. These two are in memory.c.
void *allocate(Index bytes);
void release(void *memory);

// A thread's working memory, from which a task takes its buffers in turn.
typedef struct {
    char *next;
} Scratch;

// So many bytes of scratch hold a buffer of `bytes`.
INLINE Index room_for(Index bytes) {
    return round_up(bytes, 64);
}

INLINE void *take(Scratch *scratch, Index bytes) {
    void *buffer = scratch->next;
    scratch->next += room_for(bytes);
    return buffer;
}

// Where one of `shares` nearly equal shares of `total` starts, on a multiple of `step`.
INLINE Index share_start(Index total, Index shares, Index share, Index step) {
    return MIN(total, divide_up(total, step) * share / shares * step);
}

typedef void Task(const void *job, Index number, Scratch scratch);

// A thread takes the next task whenever it is free.
Status run_tasks(Index threads, Index tasks, Task *task, const void *job, Index scratch_bytes);

// One thread for a job of so few vector operations that waking the others would take longer than it saves.
INLINE Index threads_for(Index threads, Index operations) {
    return operations < 16384 ? 1 : threads;
}
