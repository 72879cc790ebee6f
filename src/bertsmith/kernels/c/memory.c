// The kernels' working memory.
#include <stdatomic.h>
#include <stdlib.h>

#include "multiply.h"

#ifdef _WIN32
// Windows gives each large block back to the system, and the next call would fault its pages in again. So released
// blocks are kept, by their size, which is a power of two. A block's first cache line holds its exponent.
enum { BLOCKS_OF_A_SIZE = 64, LARGEST_KEPT_EXPONENT = 26 };
static char *_Atomic kept[LARGEST_KEPT_EXPONENT + 1][BLOCKS_OF_A_SIZE];

void *allocate(Index bytes) {
    int exponent = 64 - __builtin_clzll(bytes + CACHE_LINE);
    bool is_kept = exponent <= LARGEST_KEPT_EXPONENT;
    char *block = NULL;
    for (int place = 0; is_kept && !block && place < BLOCKS_OF_A_SIZE; place++)
        block = atomic_exchange(&kept[exponent][place], NULL);
    if (!block)
        block = _aligned_malloc(is_kept ? 1 << exponent : bytes + CACHE_LINE, CACHE_LINE);
    if (!block)
        return NULL;
    *block = exponent;
    return block + CACHE_LINE;
}

void release(void *memory) {
    char *block = memory ? (char *)memory - CACHE_LINE : NULL;
    for (int place = 0; block && *block <= LARGEST_KEPT_EXPONENT && place < BLOCKS_OF_A_SIZE; place++)
        block = atomic_exchange(&kept[(int)*block][place], block);
    _aligned_free(block);
}
#else
void *allocate(Index bytes) {
    return aligned_alloc(CACHE_LINE, room_for(bytes + 1));  // macOS takes only a multiple of the alignment
}

void release(void *memory) {
    free(memory);
}
#endif
