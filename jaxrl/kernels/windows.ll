; Windows on x86-64 grows a stack page by page. So before a frame of over one page, LLVM calls
; `__chkstk` with the frame's size in rax. Ours touches each page, and changes r10 and r11 only.
module asm "__chkstk:"
module asm "  leaq 8(%rsp), %r10"
module asm "  movq %r10, %r11"
module asm "  subq %rax, %r11"
module asm "1:"
module asm "  subq $4096, %r10"
module asm "  testq %r10, (%r10)"
module asm "  cmpq %r11, %r10"
module asm "  ja 1b"
module asm "  retq"
