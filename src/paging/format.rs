//! The bits of each architecture's page-table entries, as data for the one walker.
//!
//! Level 0 holds the smallest pages. An entry of zero is vacant. One that has only lost its valid bit is *hidden*: it
//! still holds its page, and any access faults. Accessed and dirty bits are set from the start, so an MMU never writes
//! to an entry of ours.
#![forbid(unsafe_code)]
#![cfg_attr(not(target_has_atomic = "8"), allow(dead_code, reason = "only `vm` walks tables"))]

use super::{Attributes, MemoryType, PageSizes, Rights};
use crate::{Bytes, PhysAddr};

const VALID: u64 = 1;
const PAGE_BITS: u32 = 12;
/// Only a 32-bit target has the 32-bit formats, so no other spends an instruction on them.
const MAY_BE_32_BIT: bool = cfg!(target_pointer_width = "32");

/// The layout of an MMU's page tables, with pages of 4 KiB. [`Mmu::tables`](super::Mmu::tables) gives the running CPU's.
///
/// The library uses two of the bits that an entry leaves to software: 57 and 58 on x86-64, and elsewhere the two lowest.
/// Making one takes constant time, in any context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    address_bits: u32,
    /// Above these bits a valid address has only zeroes, or only ones.
    half_bits: u32,
    pub(crate) top: u32,
    /// The highest level that can hold a page.
    pub(crate) largest: u32,
    /// A huge page must be hidden and flushed before a table takes its place.
    pub(crate) breaks_to_split: bool,
    /// A TLB may remember that a page was absent.
    pub(crate) caches_absence: bool,
    /// Addresses have 32 bits, and no hole between two halves.
    is_32_bit: bool,
    /// A table has 1,024 entries of 32 bits, and not 512 of 64.
    has_short_entries: bool,
    /// An entry holds its address, shifted right, in these bits.
    frame: u64,
    frame_shift: u32,
    /// The bits that tell a table from a huge page.
    kind: u64,
    table: u64,
    /// Rights that count only if every level above grants them too.
    inherited: u64,
    /// For a small page, and for a huge one.
    page: [u64; 2],
    /// A bit of the memory type that moves: in a small page, and in a huge one.
    high_type: [u64; 2],
    /// For a page that cannot be written, and one that can. `write_bit` tells them apart.
    write: [u64; 2],
    write_bit: u64,
    /// For a page that nobody executes, the kernel does, or user mode does.
    execute: [u64; 3],
    user: u64,
    global: [u64; 2],
    /// By `MemoryType`.
    types: [u64; 4],
    type_bits: u64,
    /// In a page, that the entry holds a reference to its frames. In a table, that it came from a split.
    pub(crate) owned: u64,
    /// The page is not counted as a process's.
    pub(crate) foreign: u64,
}

/// The bits by which a RISC-V core takes the memory type from an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RiscVTypes {
    /// The standard extension.
    Svpbmt,
    /// T-Head's C906 and C910.
    THead,
}

impl Format {
    /// x86-64 with four levels, `EFER.NXE` set, pages of up to 1 GiB, and the PAT as it is after a reset.
    /// Intel's manual, volume 3, section 4.5.
    pub const X86_64: Self = {
        const WRITABLE: u64 = 1 << 1;
        const USER: u64 = 1 << 2;
        const ACCESSED: u64 = 1 << 5;
        const DIRTY: u64 = 1 << 6;
        const HUGE: u64 = 1 << 7;
        const UNCACHED: u64 = 3 << 3;
        /// Uncached, unless the firmware's range registers say write-combining.
        const WEAKLY_UNCACHED: u64 = 2 << 3;
        Self {
            address_bits: 48,
            half_bits: 47,
            top: 3,
            largest: 2,
            breaks_to_split: false,
            caches_absence: false,
            is_32_bit: false,
            has_short_entries: false,
            frame: (1 << 52) - (1 << PAGE_BITS),
            frame_shift: 0,
            kind: HUGE,
            table: VALID | WRITABLE | ACCESSED,
            inherited: WRITABLE | USER,
            page: [ACCESSED, ACCESSED | HUGE],
            high_type: [1 << 7, 1 << 12],
            write: [0, WRITABLE | DIRTY],
            write_bit: WRITABLE,
            execute: [1 << 63, 0, 0],
            user: USER,
            global: [0, 1 << 8],
            types: [0, WEAKLY_UNCACHED, UNCACHED, UNCACHED],
            type_bits: UNCACHED,
            // Kernels often mark copy-on-write pages with bit 9.
            owned: 1 << 57,
            foreign: 1 << 58,
        }
    };

    /// 32-bit x86 with PAE: three levels, `EFER.NXE` set, and pages of up to 2 MiB. Intel's manual, volume 3, section 4.4.
    #[cfg(target_pointer_width = "32")]
    pub const I686_PAE: Self = Self {
        address_bits: 32,
        half_bits: 32,
        top: 2,
        largest: 1,
        is_32_bit: true,
        owned: 1 << 9,
        foreign: 1 << 10,
        ..Self::X86_64
    };

    /// 32-bit x86 with two levels, and `CR4.PSE` set for pages of 4 MiB. They reach the first 4 GiB of memory, and whatever can
    /// be read can be executed. Intel's manual, volume 3, section 4.3.
    #[cfg(target_pointer_width = "32")]
    pub const I686: Self = Self {
        top: 1,
        has_short_entries: true,
        frame: (1 << 32) - (1 << PAGE_BITS),
        execute: [0; 3],
        ..Self::I686_PAE
    };

    /// RISC-V Sv39. The machine decides what is cached, unless [`with_types`](Self::with_types) says otherwise. The
    /// privileged specification, on Sv39.
    pub const SV39: Self = {
        const READ: u64 = 1 << 1;
        const WRITE: u64 = 1 << 2;
        const EXECUTE: u64 = 1 << 3;
        const ACCESSED: u64 = 1 << 6;
        const DIRTY: u64 = 1 << 7;
        Self {
            address_bits: 39,
            half_bits: 38,
            top: 2,
            largest: 2,
            breaks_to_split: false,
            caches_absence: true,
            is_32_bit: false,
            has_short_entries: false,
            frame: (1 << 54) - (1 << 10),
            frame_shift: 2,
            kind: READ | WRITE | EXECUTE,
            table: VALID,
            inherited: 0,
            page: [READ | ACCESSED; 2],
            high_type: [0; 2],
            write: [0, WRITE | DIRTY],
            write_bit: WRITE,
            execute: [0, EXECUTE, EXECUTE],
            user: 1 << 4,
            global: [0, 1 << 5],
            types: [0; 4],
            type_bits: 0,
            owned: 1 << 8,
            foreign: 1 << 9,
        }
    };
    /// RISC-V Sv48, as [`SV39`](Self::SV39).
    pub const SV48: Self = Self::SV39.one_level_more();
    /// RISC-V Sv57, as [`SV39`](Self::SV39).
    pub const SV57: Self = Self::SV48.one_level_more();

    /// AArch64's first stage with the 4 KiB granule. `address_bits` is 64 less `TCR_EL1.TxSZ`, and `mair` is `MAIR_EL1`.
    /// Without normal uncached memory there, such pages get the type of a device. Arm's reference manual, section D8.3.
    ///
    /// `None` unless there are 31 to 48 bits, and `mair` has write-back memory (`0xff`) and device memory.
    #[must_use]
    pub fn aarch64(address_bits: u32, mair: u64) -> Option<Self> {
        const NOT_BLOCK: u64 = 1 << 1;
        const READ_ONLY: u64 = 1 << 7;
        const INNER_SHAREABLE: u64 = 3 << 8;
        const ACCESSED: u64 = 1 << 10;
        const NOT_KERNEL_CODE: u64 = 1 << 53;
        const NOT_USER_CODE: u64 = 1 << 54;
        (31..=48).contains(&address_bits).then_some(())?;
        let index = |wanted: &[u8]| {
            Some((mair.to_le_bytes().iter().position(|it| wanted.contains(it))? as u64) << 2)
        };
        let (normal, device) = (index(&[0xff])? | INNER_SHAREABLE, index(&[0x00, 0x04])?);
        let uncached = index(&[0x44]).map_or(device, |it| it | INNER_SHAREABLE);
        Some(Self {
            address_bits,
            half_bits: address_bits,
            top: (address_bits - PAGE_BITS - 1) / 9,
            largest: 2,
            breaks_to_split: true,
            caches_absence: false,
            is_32_bit: false,
            has_short_entries: false,
            frame: (1 << 48) - (1 << PAGE_BITS),
            frame_shift: 0,
            kind: NOT_BLOCK,
            table: VALID | NOT_BLOCK,
            inherited: 0,
            page: [ACCESSED | NOT_BLOCK, ACCESSED],
            high_type: [0; 2],
            write: [READ_ONLY, 0],
            write_bit: READ_ONLY,
            execute: [NOT_KERNEL_CODE | NOT_USER_CODE, NOT_USER_CODE, NOT_KERNEL_CODE],
            user: 1 << 6,
            global: [1 << 11, 0],
            types: [normal, uncached, uncached, device],
            type_bits: 7 << 2 | INNER_SHAREABLE,
            owned: 1 << 55,
            foreign: 1 << 56,
        })
    }

    /// A RISC-V format whose entries give the memory type.
    #[must_use]
    pub const fn with_types(self, types: RiscVTypes) -> Self {
        const SHAREABLE: u64 = 1 << 60;
        const BUFFERABLE: u64 = 1 << 61;
        const CACHEABLE: u64 = 1 << 62;
        const STRONGLY_ORDERED: u64 = 1 << 63;
        self.with_type_bits(match types {
            RiscVTypes::Svpbmt => [0, 1 << 61, 1 << 61, 2 << 61],
            RiscVTypes::THead => [
                SHAREABLE | BUFFERABLE | CACHEABLE,
                SHAREABLE | BUFFERABLE,
                SHAREABLE,
                SHAREABLE | STRONGLY_ORDERED,
            ],
        })
    }

    pub(crate) const fn with_type_bits(self, types: [u64; 4]) -> Self {
        Self { types, type_bits: types[0] | types[1] | types[2] | types[3], ..self }
    }

    const fn one_level_more(self) -> Self {
        let (address_bits, half_bits) = (self.address_bits + 9, self.half_bits + 9);
        Self { address_bits, half_bits, top: self.top + 1, ..self }
    }

    /// [`X86_64`](Self::X86_64), for a CPU that has or lacks each of these.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn x86_64(five_levels: bool, pages_1g: bool) -> Self {
        let format = if five_levels { Self::X86_64.one_level_more() } else { Self::X86_64 };
        Self { largest: 1 + u32::from(pages_1g), ..format }
    }

    #[cfg(target_arch = "x86")]
    pub(super) fn without_huge_pages(self) -> Self {
        Self { largest: 0, ..self }
    }

    /// One of x86's formats, for a CPU on which each of these is on or off.
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    pub(super) fn on_x86(mut self, no_execute: bool, combines: bool) -> Self {
        /// Entry 1 of the PAT.
        const WRITE_COMBINING: u64 = 1 << 3;
        if !no_execute {
            self.execute = [0; 3];
        }
        if combines {
            self.types[MemoryType::WriteCombining as usize] = WRITE_COMBINING;
        }
        self
    }

    /// The sizes that a page can have.
    #[must_use]
    pub fn page_sizes(&self) -> PageSizes {
        self.levels().up_to(Bytes::new(self.size(self.largest)))
    }
}

/// Geometry.
impl Format {
    /// What an entry covers at each level.
    pub(crate) fn levels(&self) -> PageSizes {
        let all = if self.has_short_entries() { PageSizes::I686 } else { PageSizes::RISCV_SV57 };
        all.up_to(Bytes::new(self.size(self.top)))
    }

    #[inline]
    pub(crate) const fn has_short_entries(&self) -> bool {
        MAY_BE_32_BIT && self.has_short_entries
    }

    /// Whether a CPU reads the top-level table only when it loads it or flushes everything, as with PAE.
    #[inline]
    pub(crate) const fn caches_top(&self) -> bool {
        MAY_BE_32_BIT && self.is_32_bit && !self.has_short_entries
    }

    #[inline]
    pub(crate) const fn has_huge_pages(&self) -> bool {
        !MAY_BE_32_BIT || self.largest > 0
    }

    /// The entries in a table below the top level.
    #[inline]
    pub(crate) const fn entries(&self) -> u64 {
        if self.has_short_entries() { 1024 } else { 512 }
    }

    #[inline]
    pub(crate) const fn entry_size(&self) -> usize {
        if self.has_short_entries() { 4 } else { 8 }
    }

    #[inline]
    pub(crate) const fn shift(&self, level: u32) -> u32 {
        PAGE_BITS + (9 + self.has_short_entries() as u32) * level
    }

    /// The bytes that an entry of `level` covers.
    #[inline]
    pub(crate) const fn size(&self, level: u32) -> u64 {
        1 << self.shift(level)
    }

    /// The frames that an entry of `level` covers.
    #[inline]
    pub(crate) const fn frames(&self, level: u32) -> u64 {
        self.size(level) >> PAGE_BITS
    }

    pub(crate) fn level_of(&self, size: Bytes) -> Option<u32> {
        (0..=self.top).find(|&level| self.size(level) == size.get())
    }

    #[inline]
    pub(crate) const fn index(&self, address: u64, level: u32) -> usize {
        (((address & ((1 << self.address_bits) - 1)) >> self.shift(level)) & (self.entries() - 1))
            as usize
    }

    /// Whether the addresses from `first` to `last` all lie in one half that the tables translate.
    pub(crate) const fn translates(&self, first: u64, last: u64) -> bool {
        let half = first >> self.half_bits;
        let is_upper = half == u64::MAX >> self.half_bits && !(MAY_BE_32_BIT && self.is_32_bit);
        half == last >> self.half_bits && (half == 0 || is_upper)
    }

    /// With 32 bits, a kernel may give its processes some of that half too.
    pub(crate) const fn is_in_upper_half(&self, address: u64) -> bool {
        address >> (self.half_bits - self.is_32_bit as u32) != 0
    }

    /// The first physical address that no entry can hold.
    pub(crate) const fn physical_end(&self) -> PhysAddr {
        PhysAddr::new((self.frame << self.frame_shift) + (1 << PAGE_BITS))
    }

    /// Whether an entry can hold every address below `end`.
    pub(crate) const fn reaches(&self, end: PhysAddr) -> bool {
        end.get() <= self.physical_end().get()
    }

    pub(crate) const fn has_types(&self) -> bool {
        self.type_bits != 0
    }
}

/// Entries.
impl Format {
    /// The entry of a page.
    #[inline]
    pub(crate) fn page(&self, memory: PhysAddr, level: u32, attributes: Attributes) -> u64 {
        let Attributes { rights, memory_type, is_user, is_global } = attributes;
        memory.get() >> self.frame_shift
            | self.page[usize::from(level > 0)]
            | self.types[memory_type as usize]
            | self.global[usize::from(is_global)]
            | if is_user { self.user } else { 0 }
            | self.right_bits(rights, is_user)
    }

    #[inline]
    fn right_bits(&self, rights: Rights, is_user: bool) -> u64 {
        let runs = usize::from(rights.contains(Rights::EXECUTE)) << usize::from(is_user);
        u64::from(!rights.is_empty())
            | self.write[usize::from(rights.contains(Rights::WRITE))]
            | self.execute[runs]
    }

    /// The entry of `level` that leads to `table`, on the way to pages like `page`.
    #[inline]
    pub(crate) fn link(&self, table: PhysAddr, level: u32, page: u64) -> u64 {
        let kind = if self.has_rights_at(level) { self.table } else { VALID };
        self.widened(table.get() >> self.frame_shift | kind, level, page)
    }

    /// A `link` that lets `page` have its rights.
    #[inline]
    pub(crate) const fn widened(&self, link: u64, level: u32, page: u64) -> u64 {
        if self.has_rights_at(level) { link | page & self.inherited } else { link }
    }

    /// At PAE's top level those bits are reserved, and a CPU refuses to load a table that has one set.
    #[inline]
    const fn has_rights_at(&self, level: u32) -> bool {
        !(self.caches_top() && level == self.top)
    }

    /// For an entry above level 0.
    #[inline]
    pub(crate) const fn is_link(&self, entry: u64) -> bool {
        (entry ^ self.table) & (self.kind | VALID) == 0
    }

    /// The start of the page, or with level 0 of the table, that `entry` holds.
    #[inline]
    pub(crate) const fn memory(&self, entry: u64, level: u32) -> PhysAddr {
        PhysAddr::new((entry & self.frame) << self.frame_shift & !(self.size(level) - 1))
    }

    #[inline]
    pub(crate) const fn with_memory(&self, entry: u64, memory: PhysAddr) -> u64 {
        entry & !self.frame | memory.get() >> self.frame_shift
    }

    /// Whether user mode can reach the page.
    pub(crate) const fn is_user(&self, entry: u64) -> bool {
        entry & self.user != 0
    }

    #[inline]
    pub(crate) const fn is_writable(&self, entry: u64) -> bool {
        (entry ^ self.write[1]) & self.write_bit == 0
    }

    #[inline]
    pub(crate) const fn with_write(&self, entry: u64, may_write: bool) -> u64 {
        entry & !(self.write[0] | self.write[1]) | self.write[may_write as usize]
    }

    pub(crate) fn with_rights(&self, entry: u64, rights: Rights) -> u64 {
        let all = self.write.iter().chain(&self.execute).fold(VALID, |all, bits| all | bits);
        entry & !all | self.right_bits(rights, entry & self.user != 0)
    }

    pub(crate) const fn with_type(&self, entry: u64, level: u32, memory_type: MemoryType) -> u64 {
        let old = self.type_bits | self.high_type[(level > 0) as usize];
        entry & !old | self.types[memory_type as usize]
    }

    pub(crate) const fn hidden(entry: u64) -> u64 {
        entry & !VALID
    }

    pub(crate) const fn shown(entry: u64) -> u64 {
        entry | VALID
    }

    /// The entry of that `index` in the table which takes the place of the huge page `whole`, of `level`.
    pub(crate) const fn part(&self, whole: u64, level: u32, index: u64) -> u64 {
        let (memory, below) = (self.memory(whole, level).get(), (level > 1) as usize);
        let high_type = if whole & self.high_type[1] == 0 { 0 } else { self.high_type[below] };
        let start = PhysAddr::new(memory + index * self.size(level - 1));
        let part = self.with_memory(whole, start) & !self.page[1] | self.page[below] | high_type;
        self.with_write(part, self.is_writable(whole))
    }

    /// The huge page whose first [`part`](Self::part) may be `first`.
    pub(crate) const fn whole(&self, first: u64) -> u64 {
        first & !self.page[0] | self.page[1]
    }
}
