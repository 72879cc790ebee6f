// The kernels as a program, so that the tests can run them in an emulator or under the sanitizers.
//
// A request is a name of 32 bytes, a signature of 32 as in native.py with `-` for an absent matrix, and the
// arguments. A matrix is its description and its bytes. The reply is the status, and the bytes of each matrix.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

typedef union {
    Matrix *m;
    int64_t i;
    double f;
} Argument;

static void receive(void *to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes)
        exit(0);
}

// Each function is told of three threads, and one does their tasks in turn.
static int64_t call(const char *name, const Argument *a) {
    if (!strcmp(name, "pack_weight"))
        return pack_weight(3, a[0].m, a[1].m);
    if (!strcmp(name, "linear"))
        return linear(3, a[0].m, a[1].m, a[2].m, a[3].m, a[4].i, a[5].m, a[6].m, a[7].m, a[8].m, a[9].f);
    if (!strcmp(name, "linear_forward"))
        return linear_forward(3, a[0].m, a[1].m, a[2].i, a[3].m, a[4].m, a[5].i, a[6].m, a[7].f, a[8].i, a[9].m,
                              a[10].m, a[11].m);
    if (!strcmp(name, "linear_backward"))
        return linear_backward(3, a[0].m, a[1].m, a[2].m, a[3].m, a[4].i, a[5].m, a[6].f, a[7].i, a[8].m, a[9].m,
                               a[10].m);
    if (!strcmp(name, "layer_norm"))
        return layer_norm(3, a[0].m, a[1].m, a[2].m, a[3].m, a[4].f);
    if (!strcmp(name, "layer_norm_backward"))
        return layer_norm_backward(3, a[0].m, a[1].m, a[2].m, a[3].f, a[4].m, a[5].m, a[6].m);
    if (!strcmp(name, "attention"))
        return attention(3, a[0].m, a[1].m, a[2].m, a[3].m, a[4].i, a[5].i, a[6].m, a[7].f, a[8].i, a[9].m);
    if (!strcmp(name, "attention_backward"))
        return attention_backward(3, a[0].m, a[1].m, a[2].m, a[3].m, a[4].i, a[5].i, a[6].m, a[7].f, a[8].i, a[9].m,
                                  a[10].m, a[11].m, a[12].m, a[13].m);
    if (!strcmp(name, "word_loss"))
        return word_loss(3, a[0].m, a[1].m, a[2].i, a[3].m, a[4].m, a[5].m, a[6].m, a[7].m, a[8].m);
    if (!strcmp(name, "word_loss_backward"))
        return word_loss_backward(3, a[0].m, a[1].m, a[2].i, a[3].m, a[4].m, a[5].m, a[6].f, a[7].m, a[8].m,
                                  a[9].m);
    if (!strcmp(name, "passes_self_test"))
        return passes_self_test();
    abort();
}

int main(void) {
    for (;;) {
        char name[32];
        char signature[32];
        Argument arguments[32];
        Matrix matrices[32];
        int64_t sizes[32];
        receive(name, sizeof name);
        receive(signature, sizeof signature);
        for (int n = 0; signature[n]; n++) {
            arguments[n].m = signature[n] == 'm' ? &matrices[n] : NULL;
            if (signature[n] == 'm') {
                receive(&sizes[n], 8);
                receive(&matrices[n].type, 5 * 8);
                matrices[n].data = malloc(sizes[n]);  // no larger, so that the sanitizer sees any step outside
                receive(matrices[n].data, sizes[n]);
            } else if (signature[n] != '-') {
                receive(&arguments[n], 8);
            }
        }

        int64_t status = call(name, arguments);
        fwrite(&status, 8, 1, stdout);
        for (int n = 0; signature[n]; n++) {
            if (signature[n] == 'm') {
                fwrite(matrices[n].data, 1, sizes[n], stdout);
                free(matrices[n].data);
            }
        }
        fflush(stdout);
    }
}
