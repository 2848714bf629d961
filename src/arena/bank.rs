//! Memory on its way into a [`Heap`](super::Heap), and the proof that the heap may have it.

use core::mem::MaybeUninit;

use super::place::GRANULE;
use crate::Capabilities;

/// A number that the program gives a bank, so that it can [demand](super::Heap::demanding_bank) that one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
pub struct BankId(u8);

impl BankId {
    /// Wraps the number. Banks that are given none have 0.
    #[must_use]
    pub const fn new(id: u8) -> Self {
        Self(id)
    }

    /// The plain number.
    #[must_use]
    pub const fn get(self) -> u8 {
        self.0
    }
}

/// Which requests a bank serves, and in what turn. Any bytes are a role, since a shared pool stores one.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Role {
    /// Not 0 if plain requests pass the bank by.
    closed: u8,
    pub(super) capabilities: Capabilities,
    pub(super) rank: u8,
    pub(super) id: BankId,
}

impl Role {
    pub(super) const DEFAULT: Self =
        Self { closed: 0, capabilities: Capabilities::DMA, rank: 128, id: BankId(0) };

    #[inline]
    pub(super) const fn is_open(&self) -> bool {
        self.closed == 0
    }
}

/// A range of RAM for a heap, with what it can do and how much it is preferred.
///
/// Make one from a `&'static` [`Buffer`](super::Buffer), from a `&'static mut [MaybeUninit<u8>]` or with
/// [`from_raw`](Self::from_raw). Every method takes constant time and may be called anywhere.
#[derive(Debug)]
#[must_use]
pub struct Bank {
    pub(super) start: *mut u8,
    pub(super) size: usize,
    pub(super) role: Role,
    /// Blocks start and end at multiples of this power of two.
    pub(super) step: usize,
    /// What it can do if it starts a heap. `role` has what it can do if it is added.
    capabilities_if_first: Capabilities,
    /// Whether it must be [claimed](super::buffer::Claim) before the memory is touched.
    pub(super) is_buffer: bool,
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
        Self {
            start,
            size,
            role: Role { capabilities: Capabilities::empty(), ..Role::DEFAULT },
            step: GRANULE,
            capabilities_if_first: Role::DEFAULT.capabilities,
            is_buffer: false,
        }
    }

    /// Says what the memory can do. By default the bank that starts a heap has [`Capabilities::DMA`], and
    /// one that is added has none.
    pub const fn with_capabilities(self, capabilities: Capabilities) -> Self {
        Self {
            role: Role { capabilities, ..self.role },
            capabilities_if_first: capabilities,
            ..self
        }
    }

    #[inline]
    pub(super) const fn into_first(self) -> Self {
        let capabilities = self.capabilities_if_first;
        self.with_capabilities(capabilities)
    }

    #[inline]
    pub(super) const fn into_buffer(self) -> Self {
        Self { is_buffer: true, ..self }
    }

    /// Sets the bank's place in the order of preference. Lower ranks are tried first, and equal
    /// ones in the order they were added. The default is 128.
    pub const fn with_rank(self, rank: u8) -> Self {
        Self { role: Role { rank, ..self.role }, ..self }
    }

    /// Names the bank for [`Heap::demanding_bank`](super::Heap::demanding_bank). Several banks may
    /// share an id.
    pub const fn with_id(self, id: BankId) -> Self {
        Self { role: Role { id, ..self.role }, ..self }
    }

    /// Closes the bank to plain requests, such as those of `Box` and `Arc`. It then serves only a
    /// demand for its id, or for capabilities that it has.
    pub const fn on_demand_only(self) -> Self {
        Self { role: Role { closed: 1, ..self.role }, ..self }
    }

    /// Aligns and pads every block in the bank to a cache line of `bytes`: 32 on a Cortex-M7. A block
    /// then shares no line with another, nor with the heap's own records, so its lines can be cleaned or
    /// invalidated for DMA. It is still freed with the layout that it was asked for with.
    ///
    /// `bytes` is rounded up to a power of two, of at most 65,536. The bank needs 104 bytes and three lines.
    pub const fn with_cache_line(self, bytes: usize) -> Self {
        let step = match bytes {
            ..GRANULE => GRANULE,
            GRANULE..0x1_0000 => bytes.next_power_of_two(),
            _ => 0x1_0000,
        };
        Self { step, ..self }
    }

    /// Makes one bank of two that touch, in either order, so that a block can span both. It has the
    /// capabilities that both have, the longer cache line, and the rank and id of `self`. It is closed to
    /// plain requests if either was.
    ///
    /// # Errors
    ///
    /// They do not touch, or one is a [`Buffer`](super::Buffer). Both are given back.
    ///
    /// # Safety
    ///
    /// One access may span both: they are parts of one Rust allocation, or RAM outside any, such as two
    /// regions of the linker script.
    pub unsafe fn join(self, other: Self) -> Result<Self, [Self; 2]> {
        let (low, high) = if self.start <= other.start { (&self, &other) } else { (&other, &self) };
        let touch = high.start.expose_provenance() - low.start.expose_provenance() == low.size;
        let size = low.size.checked_add(high.size);
        let Some(size) = size.filter(|_| touch && !self.is_buffer && !other.is_buffer) else {
            return Err([self, other]);
        };
        let role = Role {
            closed: self.role.closed | other.role.closed,
            capabilities: self.role.capabilities & other.role.capabilities,
            ..self.role
        };
        let start = core::ptr::with_exposed_provenance_mut(low.start.addr());
        let capabilities_if_first = self.capabilities_if_first & other.capabilities_if_first;
        let step = self.step.max(other.step);
        Ok(Self { start, size, role, step, capabilities_if_first, ..self })
    }
}

impl From<&'static mut [MaybeUninit<u8>]> for Bank {
    #[inline]
    fn from(memory: &'static mut [MaybeUninit<u8>]) -> Self {
        // SAFETY: the borrow is exclusive and never ends.
        unsafe { Self::from_raw(memory.as_mut_ptr().cast(), memory.len()) }
    }
}
