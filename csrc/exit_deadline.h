// Ends the process a set time after a signal. It needs no GIL, so no thread can delay it.
#pragma once

namespace tokenmill {

// Wraps the handler that Python has installed for the signal. The process then exits with `status`
// at most `seconds` after the first such signal, and `repeat_seconds` after any further one. From
// the first, SIGALRM exits at once.
void exit_after_signal(int number, unsigned seconds, unsigned repeat_seconds, int status);

}  // namespace tokenmill
