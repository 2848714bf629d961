//! What happens when the user's code panics inside a call of ours.
#![forbid(unsafe_code)]

/// Keeps a panic from unwinding out of `GlobalAlloc`, which would be undefined behaviour. A panic cannot
/// leave an `extern "C"` function; it aborts the program.
#[inline(always)]
pub(crate) extern "C" fn without_unwinding<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Runs a function when it is dropped, and so also when a callback unwinds.
pub(crate) struct Finally<F: FnMut()>(pub(crate) F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
