//! One line of a capture. The text is version 1 of a format that `cargo lab` reads for good:
//!
//! ```text
//! @fw1 SEQUENCE CPU a ADDRESS BYTES ALIGN *CHECK
//! @fw1 SEQUENCE CPU f ADDRESS *CHECK
//! @fw1 SEQUENCE CPU r OLD NEW BYTES BEGAN *CHECK
//! ```
#![forbid(unsafe_code)]

use core::fmt;

/// An address of 0 says that the call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Call {
    Alloc {
        address: usize,
        size: usize,
        align: usize,
    },
    Free {
        address: usize,
    },
    /// `began` is the sequence number that was next when the call began. Another CPU may be given
    /// `old`, and record that, before this record is numbered; `began` tells the two blocks apart.
    Resize {
        old: usize,
        new: usize,
        size: usize,
        began: u32,
    },
}

/// One call on a heap, as a [`Recorder`](super::Recorder) saw it.
///
/// `Display` and `defmt::Format` give the same line, without a line end. It has a prefix, a sequence
/// number and a checksum, so it may share a log with other output and still be read safely.
/// Formatting takes constant time, allocates nothing and may be done in an interrupt handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub(super) sequence: u32,
    pub(super) cpu: u32,
    pub(super) call: Call,
}

impl Record {
    /// FNV-1a over the line's values rather than its text, which defmt never has on the target.
    fn check(&self) -> u32 {
        let (letter, fields): (u8, &[usize]) = match self.call {
            Call::Alloc { address, size, align } => (b'a', &[address, size, align]),
            Call::Free { address } => (b'f', &[address]),
            Call::Resize { old, new, size, began } => (b'r', &[old, new, size, began as usize]),
        };
        let head = [self.sequence as usize, self.cpu as usize, letter.into()];
        let bytes = head.iter().chain(fields).flat_map(|&value| (value as u64).to_le_bytes());
        bytes.fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "@fw1 {} {} ", self.sequence, self.cpu)?;
        match self.call {
            Call::Alloc { address, size, align } => write!(f, "a {address:x} {size} {align}"),
            Call::Free { address } => write!(f, "f {address:x}"),
            Call::Resize { old, new, size, began } => write!(f, "r {old:x} {new:x} {size} {began}"),
        }?;
        write!(f, " *{:08x}", self.check())
    }
}

// defmt sends a `usize` as 32 bits, which would cut a kernel's addresses short.
#[cfg(feature = "defmt-1")]
impl defmt::Format for Record {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "@fw1 {=u32} {=u32} ", self.sequence, self.cpu);
        match self.call {
            Call::Alloc { address, size, align } => {
                let (address, size, align) = (address as u64, size as u64, align as u64);
                defmt::write!(f, "a {=u64:x} {=u64} {=u64}", address, size, align);
            }
            Call::Free { address } => defmt::write!(f, "f {=u64:x}", address as u64),
            Call::Resize { old, new, size, began } => {
                let (old, new, size) = (old as u64, new as u64, size as u64);
                defmt::write!(f, "r {=u64:x} {=u64:x} {=u64} {=u32}", old, new, size, began);
            }
        }
        defmt::write!(f, " *{=u32:08x}", self.check());
    }
}

/// A sink for a [`Recorder`](super::Recorder) that prints through defmt, whatever the log level.
///
/// It takes as long as the logger does, and may run in an interrupt handler. defmt is not
/// re-entrant: while recording, no `Format` implementation may allocate or free.
#[cfg(feature = "defmt-1")]
#[inline]
pub fn log_record(record: Record) {
    defmt::println!("{}", record);
}
