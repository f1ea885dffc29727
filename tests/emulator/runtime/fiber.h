// A stack of its own for each CUDA thread. swapcontext would make a system call at every switch.
#pragma once

namespace emulator {

using Context = void*;  // the stack pointer of something suspended, with its registers on top

// A context that calls `start`, which must not return, on the stack of this index.
Context new_fiber(unsigned index, void (*start)());

extern "C" void switch_context(Context* from, Context to);

}  // namespace emulator
