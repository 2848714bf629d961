//! The report of a bad free, which every layer gives in the same form (invariant 5).
#![forbid(unsafe_code)]

use core::fmt;

#[cfg(feature = "debug")]
use super::origin::{Block, Origin};
use super::unwind::without_unwinding;

/// A bad free or resize that was refused, or a write to freed memory that was found.
///
/// Two faults cannot be seen: a stale free of a block that has since been handed out again, which the `debug`
/// feature puts off, and two frees of one block that race on different CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct Misuse {
    /// What was wrong.
    pub kind: MisuseKind,
    /// The address concerned: physical for frames, the pointer's for heaps and caches.
    pub address: u64,
    /// The block that the address is in or beside, if that is known.
    #[cfg(feature = "debug")]
    pub block: Option<Block>,
    /// The call that found the misuse, or the instruction that faulted, if that is known.
    #[cfg(feature = "debug")]
    pub found: Option<Origin>,
}

/// The ways to misuse an allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum MisuseKind {
    /// The memory is already free.
    Double,
    /// The memory did not come from this allocator.
    Foreign,
    /// The address is inside an allocation, not at its start.
    Interior,
    /// The allocation has another size.
    WrongSize,
    /// Free memory was written to, through a stale pointer or past the end of a block. The `poison` feature
    /// finds any such write; without it, an [`arena`](crate::arena) finds one to a size or link that it needs.
    WriteAfterFree,
    /// The memory after a block's last byte was written, or read if it is a guard page.
    #[cfg(feature = "debug")]
    Overflow,
    /// The same for the memory before a block's first byte.
    #[cfg(feature = "debug")]
    Underflow,
    /// A guarded block was read or written after its free.
    #[cfg(feature = "debug")]
    UseAfterFree,
}

impl MisuseKind {
    #[inline]
    pub(crate) const fn at(self, address: u64) -> Misuse {
        Misuse {
            kind: self,
            address,
            #[cfg(feature = "debug")]
            block: None,
            #[cfg(feature = "debug")]
            found: None,
        }
    }
}

impl Misuse {
    /// How far the address is from the start of the [`block`](Self::block). Takes constant time, in any context.
    #[cfg(feature = "debug")]
    #[must_use]
    pub fn offset(&self) -> Option<i64> {
        self.block.map(|block| self.address.wrapping_sub(block.address) as i64)
    }

    /// Stops the program, for a call that has no hook to tell and cannot return the error. The panic
    /// handler gets the kind and the address, and the panic never unwinds. The handler may allocate,
    /// so the caller holds no lock.
    #[cold]
    #[inline(never)]
    pub(crate) fn stop(self) -> ! {
        without_unwinding(move || panic!("{self}"))
    }
}

// Writes nothing but plain strings, so that `stop` brings none of `core::fmt` into a board's flash.
impl fmt::Display for Misuse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            MisuseKind::Double => "double free: the memory is already free",
            MisuseKind::Foreign => "foreign free: the memory is not from this allocator",
            MisuseKind::Interior => "interior free: the address is not the start of its allocation",
            MisuseKind::WrongSize => "wrong-size free: the allocation has another size",
            MisuseKind::WriteAfterFree => "write after free",
            #[cfg(feature = "debug")]
            MisuseKind::Overflow => "overflow: an access past the end of a block",
            #[cfg(feature = "debug")]
            MisuseKind::Underflow => "underflow: an access before the start of a block",
            #[cfg(feature = "debug")]
            MisuseKind::UseAfterFree => "use after free",
        };
        f.write_str(what)?;
        f.write_str(" (at 0x")?;
        let mut rest = self.address;
        let mut begun = false;
        for left in (0..u64::BITS / 4).rev() {
            let digit = (rest >> 60) as usize;
            rest <<= 4;
            begun |= digit != 0 || left == 0;
            if begun {
                f.write_str("0123456789abcdef".get(digit..digit + 1).unwrap_or_default())?;
            }
        }
        f.write_str(")")?;
        #[cfg(feature = "debug")]
        {
            if let (Some(block), Some(offset)) = (self.block, self.offset()) {
                write!(f, "\n  offset {offset} of {block}")?;
            }
            self.found.map_or(Ok(()), |found| write!(f, "\n  found {found}"))?;
        }
        Ok(())
    }
}

impl core::error::Error for Misuse {}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::format;

    use super::MisuseKind;

    #[test]
    fn the_address_reads_as_the_standard_formatter_writes_it() {
        for address in [0, 1, 0x10, 0x2000_0988, 0x0123_4567_89ab_cdef, u64::MAX] {
            let text = format!("{}", MisuseKind::WriteAfterFree.at(address));
            assert_eq!(text, format!("write after free (at {address:#x})"));
        }
    }
}
