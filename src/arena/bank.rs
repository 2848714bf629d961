//! Memory on its way into a [`Heap`](super::Heap), and the proof that the heap may have it.

use core::cell::UnsafeCell;
use core::fmt;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicBool;

use crate::Capabilities;

/// `N` bytes for a heap, as a `static` that needs no `unsafe`. It lies in `.bss`, and only one heap
/// can ever take it.
#[repr(C, align(8))]
pub struct Buffer<const N: usize> {
    bytes: UnsafeCell<[MaybeUninit<u8>; N]>,
    taken: AtomicBool,
}

// SAFETY: only the heap that sets `taken`, in a critical section, reaches the bytes.
unsafe impl<const N: usize> Sync for Buffer<N> {}

impl<const N: usize> Buffer<N> {
    /// A buffer that no heap has taken. Takes constant time, in any context.
    #[must_use]
    pub const fn new() -> Self {
        Self { bytes: UnsafeCell::new([MaybeUninit::uninit(); N]), taken: AtomicBool::new(false) }
    }
}

impl<const N: usize> Default for Buffer<N> {
    fn default() -> Self {
        Self::new()
    }
}

impl<const N: usize> fmt::Debug for Buffer<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("size", &N).field("taken", &self.taken).finish()
    }
}

/// A range of RAM for a heap, with what it can do and how much it is preferred.
///
/// Make one from a `&'static` [`Buffer`], from a `&'static mut [MaybeUninit<u8>]` or with
/// [`from_raw`](Self::from_raw). Every method takes constant time and may be called anywhere.
#[derive(Debug)]
#[must_use]
pub struct Bank {
    pub(super) start: *mut u8,
    pub(super) size: usize,
    pub(super) capabilities: Capabilities,
    pub(super) rank: u8,
    /// Must be set, from clear, before the memory is touched.
    pub(super) taken: Option<&'static AtomicBool>,
}

// SAFETY: a bank is a claim on plain bytes that live for ever.
unsafe impl Send for Bank {}

impl Bank {
    /// `size` bytes at `start`, such as the RAM that the linker left over. Any alignment will do.
    ///
    /// # Safety
    ///
    /// Once a heap has accepted the bank, the bytes may be read and written, and nothing else uses
    /// them, for as long as that heap or any of its blocks is in use.
    pub const unsafe fn from_raw(start: *mut u8, size: usize) -> Self {
        Self { start, size, capabilities: Capabilities::DMA, rank: 128, taken: None }
    }

    /// Says what the memory can do. The default is [`Capabilities::DMA`] alone.
    pub const fn with_capabilities(self, capabilities: Capabilities) -> Self {
        Self { capabilities, ..self }
    }

    /// Sets the bank's place in the order of preference. Lower ranks are tried first, and equal
    /// ones in the order they were added. The default is 128.
    pub const fn with_rank(self, rank: u8) -> Self {
        Self { rank, ..self }
    }
}

impl<const N: usize> From<&'static Buffer<N>> for Bank {
    fn from(buffer: &'static Buffer<N>) -> Self {
        // SAFETY: the bytes live for ever, and `taken` lets only one heap accept them.
        let bank = unsafe { Self::from_raw(buffer.bytes.get().cast(), N) };
        Self { taken: Some(&buffer.taken), ..bank }
    }
}

impl From<&'static mut [MaybeUninit<u8>]> for Bank {
    #[inline]
    fn from(memory: &'static mut [MaybeUninit<u8>]) -> Self {
        // SAFETY: the borrow is exclusive and never ends.
        unsafe { Self::from_raw(memory.as_mut_ptr().cast(), memory.len()) }
    }
}
