//! RAM in a file, page tables in a map, and a TLB that keeps every translation until it is flushed.
//!
//! A page is really mapped, with `mmap`, from the time it is entered until the flush that removes it.
//! The model panics if an address, a frame or a page table is reused before that flush.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::{Arc, Barrier, Mutex, MutexGuard};

use framewright::map::Region;
use framewright::paging::{Flush, Page, PageSizes, Stale, VirtAddr};
use framewright::vm::{Access, Fallback, KernelSpace, MapFailure, PageMapper, SpareTables};
use framewright::{Bytes, Config, Frames, GIB, KIB, Memory, PhysAddr, PhysRange, Run};

use crate::host::{Smp, record};

pub const PAGE: usize = 4096;
const REACHES: [u64; 3] = [512 << 30, 1 << 30, 2 << 20];

/// A page table, by the first address and the length of its reach.
type Place = (u64, u64);

#[derive(Default)]
pub struct State {
    pub pages: BTreeMap<u64, (PhysRange, Access)>,
    pub tables: BTreeMap<Place, PhysAddr>,
    /// Unmapped but not flushed, each with whether a run started at its memory then.
    pub stale: BTreeMap<u64, (PhysRange, bool)>,
    stale_tables: BTreeMap<Place, PhysAddr>,
    pub flushes: u64,
    /// After that many others, a flush meets the test here twice before it does its work.
    pub gate: Option<(u32, Arc<Barrier>)>,
    pub needs_interrupts: bool,
    pub caches_absent_pages: bool,
}

pub struct Model {
    state: Mutex<State>,
    frames: &'static Frames<Smp>,
    file: i32,
    ram: Bytes,
}

#[derive(Clone, Copy)]
pub struct Mmu(&'static Model);

thread_local! {
    /// Stands for a page-table lock of the kernel's own, which the mapper takes too.
    pub static HOLDS_OWN_LOCK: Cell<bool> = const { Cell::new(false) };
}

impl Mmu {
    pub fn state(&self) -> MutexGuard<'static, State> {
        self.0.state.lock().unwrap()
    }
}

fn mmap(address: u64, size: Bytes, protection: i32, flags: i32, file: i32, offset: u64) -> u64 {
    let hint = ptr::with_exposed_provenance_mut(address as usize);
    // SAFETY: fixed addresses lie in a range that this file reserved.
    let start =
        unsafe { libc::mmap(hint, size.get() as usize, protection, flags, file, offset as _) };
    assert_ne!(start, libc::MAP_FAILED);
    start.expose_provenance() as u64
}

fn reserve(address: u64, size: Bytes) -> u64 {
    let fixed = if address == 0 { 0 } else { libc::MAP_FIXED };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | fixed;
    mmap(address, size, libc::PROT_NONE, flags, -1, 0)
}

// SAFETY: the host's MMU follows the model.
unsafe impl PageMapper for Mmu {
    fn levels(&self) -> PageSizes {
        PageSizes::RISCV_SV48
    }

    fn largest_page(&self) -> Bytes {
        GIB
    }

    fn is_locked_here() -> bool {
        HOLDS_OWN_LOCK.get()
    }

    fn caches_absent_pages(&self) -> bool {
        self.state().caches_absent_pages
    }

    unsafe fn map(
        &mut self,
        page: Page,
        access: Access,
        spare: &mut SpareTables,
    ) -> Result<(), MapFailure> {
        assert!(!HOLDS_OWN_LOCK.get(), "a deadlock");
        let (mut state, start, size) = (self.state(), page.virt.get(), page.size.get());
        if page.phys.get() >> 52 != 0 {
            return Err(MapFailure::BadAddress);
        }
        assert!((start | page.phys.get()).is_multiple_of(size), "{page:?} is misaligned");
        let below = state.pages.range(..start + size).next_back().map(|(at, it)| (at, it.0));
        let stale = state.stale.range(..start + size).next_back().map(|(at, it)| (at, it.0));
        for (at, memory) in below.into_iter().chain(stale) {
            assert!(at + memory.size().get() <= start, "{page:?} is mapped, or still in a TLB");
        }
        assert!(!state.tables.contains_key(&(start, size)), "a table is in the way of {page:?}");
        for place in REACHES.map(|reach| (start & !(reach - 1), reach)) {
            assert!(!state.stale_tables.contains_key(&place), "a TLB holds an old table there");
            if place.1 > size && !state.tables.contains_key(&place) {
                state.tables.insert(place, spare.take().ok_or(MapFailure::NeedsTable)?);
            }
        }
        state.pages.insert(start, (PhysRange::at(page.phys, size), access));
        if page.phys < self.0.ram.into() {
            let write = if access.is_writable() { libc::PROT_WRITE } else { 0 };
            let flags = libc::MAP_SHARED | libc::MAP_FIXED;
            mmap(start, page.size, libc::PROT_READ | write, flags, self.0.file, page.phys.get());
        }
        Ok(())
    }

    fn translate(&mut self, address: VirtAddr) -> Option<PhysRange> {
        assert!(!HOLDS_OWN_LOCK.get(), "a deadlock");
        let state = self.state();
        let (start, (memory, _)) = state.pages.range(..=address.get()).next_back()?;
        (address.get() - start < memory.size().get()).then_some(*memory)
    }

    unsafe fn unmap(&mut self, page: Page) {
        let mut state = self.state();
        let (memory, _) = state.pages.remove(&page.virt.get()).expect("the page is mapped");
        assert_eq!(memory, PhysRange::at(page.phys, page.size));
        state.stale.insert(page.virt.get(), (memory, self.0.frames.holders(page.phys).is_ok()));
    }

    unsafe fn unlink_table(&mut self, start: VirtAddr, size: Bytes) -> Option<PhysAddr> {
        let (mut state, place) = (self.state(), (start.get(), size.get()));
        let table = state.tables.remove(&place)?;
        let reach = place.0..place.0 + place.1;
        assert!(place.1 < REACHES[0], "a top-level entry was changed");
        assert!(state.pages.range(reach.clone()).next().is_none(), "the table has pages");
        assert!(!state.tables.keys().any(|it| it.1 < place.1 && reach.contains(&it.0)));
        state.stale_tables.insert(place, table);
        Some(table)
    }
}

// SAFETY: what is named is unmapped from the host.
unsafe impl Flush for Mmu {
    fn flush(&mut self, named: Stale<'_>) {
        let gate = self.state().gate.take();
        match gate {
            Some((0, gate)) => (0..2).for_each(|_| _ = gate.wait()),
            Some((others, gate)) => self.state().gate = Some((others - 1, gate)),
            None => {}
        }
        let mut state = self.state();
        state.flushes += 1;
        let flushed: Vec<_> = if let Stale::Pages(pages) = named {
            pages.iter().filter_map(|page| state.stale.remove_entry(&page.get())).collect()
        } else {
            assert_eq!(named, Stale::Everything, "kernel pages are global");
            for table in std::mem::take(&mut state.stale_tables).into_values() {
                assert!(self.0.frames.holders(table).is_ok(), "a table was freed before the flush");
            }
            std::mem::take(&mut state.stale).into_iter().collect()
        };
        for (start, (memory, was_held)) in flushed {
            let is_held = self.0.frames.holders(memory.start()).is_ok();
            assert!(is_held || !was_held, "{memory} was freed before the flush");
            reserve(start, memory.size());
        }
    }

    fn needs_interrupts(&self) -> bool {
        self.state().needs_interrupts
    }
}

pub type Space = KernelSpace<Smp, Mmu, Mmu>;

/// What a machine has taken from the host. Dropping this gives nothing back.
#[derive(Default)]
pub struct Parts {
    values: ManuallyDrop<Vec<Arc<dyn Send + Sync>>>,
    mappings: Vec<(u64, Bytes)>,
    file: i32,
}

impl Parts {
    fn keep<T: Send + Sync + 'static>(&mut self, value: T) -> &'static T {
        let value = Arc::new(value);
        self.values.push(value.clone());
        // SAFETY: only `give_back` drops the value, and its caller has finished with the reference.
        unsafe { &*Arc::as_ptr(&value) }
    }

    /// # Safety
    ///
    /// Nothing that came from the machine is used again.
    pub unsafe fn give_back(self) {
        drop(ManuallyDrop::into_inner(self.values));
        for (start, size) in self.mappings {
            let start = ptr::with_exposed_provenance_mut(start as usize);
            // SAFETY: the mapping is the machine's.
            assert_eq!(unsafe { libc::munmap(start, size.get() as usize) }, 0);
        }
        // SAFETY: so is the file.
        assert_eq!(unsafe { libc::close(self.file) }, 0);
    }
}

/// Everything in it lasts until the process ends, as a kernel's does, unless its parts are given back.
pub struct Machine {
    pub memory: &'static Memory<Smp>,
    pub frames: &'static Frames<Smp>,
    pub space: &'static Space,
    pub mmu: Mmu,
    /// The first address of the space, a multiple of 1 GiB.
    pub base: u64,
    free_at_start: u64,
    pub parts: Parts,
}

impl Machine {
    /// With 4 GiB of addresses, and a flush that needs interrupts.
    pub fn new(ram: Bytes) -> Self {
        Self::unstarted(ram).start(4 * GIB)
    }

    pub fn unstarted(ram: Bytes) -> Self {
        // SAFETY: makes a file of this process's own.
        let file = unsafe { libc::memfd_create(c"ram".as_ptr(), libc::MFD_CLOEXEC) };
        // SAFETY: sizes that file.
        assert_eq!(unsafe { libc::ftruncate(file, ram.get() as _) }, 0);
        let direct_map =
            mmap(0, ram, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file, 0);
        let mut parts = Parts { file, ..Parts::default() };
        let memory = parts.keep(Memory::<Smp>::new());
        let config = Config::at_offset(direct_map as usize).cpus(4);
        // SAFETY: the mapping is the allocator's alone, and lasts as long as it does.
        unsafe { memory.init(&mut [Region::usable(PhysRange::at(0, ram))], config) }.unwrap();
        let frames = memory.frames();
        frames.on_misuse(record);
        let state = Mutex::new(State { needs_interrupts: true, ..State::default() });
        let mmu = Mmu(parts.keep(Model { state, frames, file, ram }));
        let reserved = reserve(0, 5 * GIB);
        parts.mappings = vec![(direct_map, ram), (reserved, 5 * GIB)];
        let (space, base) =
            (parts.keep(KernelSpace::new(frames)), reserved.next_multiple_of(GIB.get()));
        Self { memory, frames, space, mmu, base, free_at_start: 0, parts }
    }

    /// `size` is at most 4 GiB.
    pub fn start(self, size: Bytes) -> Self {
        assert!(size <= 4 * GIB);
        // SAFETY: the range is reserved for this machine.
        unsafe { self.space.init(self.base, size, self.mmu, self.mmu) }.unwrap();
        Self { free_at_start: self.free_frames(), ..self }
    }

    pub fn heap(&self) -> Fallback<Smp, Mmu, Mmu> {
        Fallback::new(self.memory, self.space)
    }

    /// The free frames, once nothing is cached or waits for a flush.
    pub fn free_frames(&self) -> u64 {
        self.frames.drain();
        self.space.flush();
        self.frames.drain();
        self.frames.stats().free.get()
    }

    /// Takes every frame, and gives back those with even numbers.
    pub fn hold_every_second_frame(&self) -> Vec<Run<'static, Smp>> {
        let mut all: Vec<_> = std::iter::from_fn(|| self.frames.alloc().ok()).collect();
        all.retain(|run| run.start().get() / 4096 % 2 == 1);
        assert!(self.frames.request(2).alloc().is_err());
        all
    }

    /// How many pages of 4 KiB and how many larger ones are mapped.
    pub fn page_counts(&self) -> (usize, usize) {
        let state = self.mmu.state();
        let small = state.pages.values().filter(|page| page.0.size() == 4 * KIB).count();
        (small, state.pages.len() - small)
    }

    /// Nothing is mapped or reserved, and every frame is back.
    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.free_frames(), self.free_at_start);
        assert_eq!((self.page_counts(), self.space.stats().mappings), ((0, 0), 0));
        assert!(self.mmu.state().stale.is_empty());
        self.memory.validate().unwrap();
    }
}

pub fn bytes(size: usize) -> Bytes {
    Bytes::from_usize(size)
}

/// Gives every 512th byte, and the last, a value that depends on its place and on `seed`.
pub fn stamp(block: &mut [u8], seed: u8) {
    marks(block.len(), seed).for_each(|(at, value)| block[at] = value);
}

/// Whether the marks that `stamp` made on `length` bytes are there, as far as `block` reaches.
pub fn is_stamped(block: &[u8], length: usize, seed: u8) -> bool {
    marks(length, seed).all(|(at, value)| block.get(at).is_none_or(|&found| found == value))
}

fn marks(length: usize, seed: u8) -> impl Iterator<Item = (usize, u8)> {
    let places = (0..length).step_by(512).chain([length - 1]);
    places.map(move |at| (at, (at / 512 % 251) as u8 ^ seed))
}
