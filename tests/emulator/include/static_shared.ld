/* Gathers a kernel's uninitialised variables, which are its __shared__ ones, so that they can be poisoned. */
SECTIONS {
  .static_shared (NOLOAD) : {
    HIDDEN(static_shared_begin = .);
    *(.bss .bss.*)
    HIDDEN(static_shared_end = .);
  }
} INSERT BEFORE .bss;
