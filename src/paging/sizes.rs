//! The page sizes of an MMU.
#![forbid(unsafe_code)]

use core::fmt;

use crate::{Bytes, GIB, KIB, MIB, TIB};

/// The page sizes that a CPU has: a set of powers of two, never empty.
///
/// Its methods take constant time and may be used in an interrupt handler.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PageSizes(
    /// The sum of the sizes, which is one bit for each.
    u64,
);

impl PageSizes {
    /// 4 KiB, 2 MiB and 1 GiB. Not every x86-64 CPU has the last; see [`up_to`](Self::up_to).
    pub const X86_64: Self = Self((4 * KIB.get()) | (2 * MIB.get()) | GIB.get());
    /// 32-bit x86 with two levels: 4 KiB, and 4 MiB once `CR4.PSE` is set.
    pub const I686: Self = Self::RISCV_SV32;
    /// 32-bit x86 with PAE: 4 KiB and 2 MiB.
    pub const I686_PAE: Self = Self((4 * KIB.get()) | (2 * MIB.get()));
    /// AArch64 with the 4 KiB granule: 4 KiB, 2 MiB and 1 GiB.
    pub const AARCH64_4K: Self = Self::X86_64;
    /// AArch64 with the 16 KiB granule: 16 KiB and 32 MiB.
    pub const AARCH64_16K: Self = Self((16 * KIB.get()) | (32 * MIB.get()));
    /// AArch64 with the 64 KiB granule: 64 KiB and 512 MiB.
    pub const AARCH64_64K: Self = Self((64 * KIB.get()) | (512 * MIB.get()));
    /// RISC-V Sv32: 4 KiB and 4 MiB.
    pub const RISCV_SV32: Self = Self((4 * KIB.get()) | (4 * MIB.get()));
    /// RISC-V Sv39: 4 KiB, 2 MiB and 1 GiB.
    pub const RISCV_SV39: Self = Self::X86_64;
    /// RISC-V Sv48: the sizes of Sv39, and 512 GiB.
    pub const RISCV_SV48: Self = Self(Self::RISCV_SV39.0 | (512 * GIB.get()));
    /// RISC-V Sv57: the sizes of Sv48, and 256 TiB.
    pub const RISCV_SV57: Self = Self(Self::RISCV_SV48.0 | (256 * TIB.get()));

    /// Any other set, such as one with AArch64's contiguous ranges or RISC-V's 64 KiB pages.
    /// `None` if `sizes` is empty or one is not a power of two. Linear in the length of `sizes`.
    #[must_use]
    pub const fn new(mut sizes: &[Bytes]) -> Option<Self> {
        let mut set = 0;
        while let [size, rest @ ..] = sizes {
            if !size.get().is_power_of_two() {
                return None;
            }
            set |= size.get();
            sizes = rest;
        }
        if set == 0 { None } else { Some(Self(set)) }
    }

    /// The set without the sizes above `largest`. The base size always stays.
    #[must_use]
    pub const fn up_to(self, largest: Bytes) -> Self {
        let allowed = u64::MAX >> (largest.get() | self.base().get()).leading_zeros();
        Self(self.0 & allowed)
    }

    /// The smallest size.
    #[must_use]
    pub const fn base(self) -> Bytes {
        Bytes::new(1 << self.0.trailing_zeros())
    }

    /// Whether `size` is one of the sizes.
    #[must_use]
    pub const fn contains(self, size: Bytes) -> bool {
        size.get().is_power_of_two() && self.0 & size.get() != 0
    }

    /// The sizes, largest first.
    pub fn iter(self) -> impl Iterator<Item = Bytes> + Clone {
        let mut left = self.0;
        core::iter::from_fn(move || {
            let size = 1 << left.checked_ilog2()?;
            left ^= size;
            Some(Bytes::new(size))
        })
    }

    /// The largest size that divides `address` and is at most `room`, or else the base size.
    pub(crate) const fn largest_at(self, address: u64, room: u64) -> u64 {
        let alignment = if address == 0 { u64::MAX } else { 1 << address.trailing_zeros() };
        let limit = if alignment < room { alignment } else { room };
        1 << self.up_to(Bytes::new(limit)).0.ilog2()
    }
}

impl fmt::Debug for PageSizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

#[cfg(feature = "defmt-1")]
impl defmt::Format for PageSizes {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "PageSizes({=u64:#x})", self.0);
    }
}
