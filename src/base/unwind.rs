//! Keeps a panic in the user's code from unwinding out of `GlobalAlloc`, which would be undefined
//! behaviour.
#![forbid(unsafe_code)]

/// A panic cannot leave an `extern "C"` function; it aborts the program.
#[inline(always)]
pub(crate) extern "C" fn without_unwinding<R>(work: impl FnOnce() -> R) -> R {
    work()
}
