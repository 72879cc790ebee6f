// All that the kernels need of MinGW's runtime on x86.
//
// Windows grows a stack one page at a time. So a function with a large frame, of `rax` bytes, first calls this to
// touch each page in turn. It must keep every register.
__asm__(".text\n"
        ".globl ___chkstk_ms\n"
        "___chkstk_ms:\n"
        "    push %rax\n"
        "    push %rcx\n"
        "    mov %rsp, %rcx\n"
        "1:  sub $4096, %rcx\n"
        "    test %rcx, (%rcx)\n"
        "    sub $4096, %rax\n"
        "    jg 1b\n"
        "    pop %rcx\n"
        "    pop %rax\n"
        "    ret\n");
