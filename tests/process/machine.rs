//! Four CPUs that walk real page tables, by a reading of the formats that shares nothing with the library's. Their TLBs keep
//! every translation until it is flushed, and on RISC-V every absence too.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard};

use framewright::map::Region;
use framewright::paging::{Format, Mmu, Rights, Stale, Tlb, VirtAddr};
use framewright::platform::{Cpus, Platform};
use framewright::vm::{Fault, KernelSpace, Place, Process, Processes, Source};
use framewright::{Bytes, Config, CpuId, Frames, GIB, PhysAddr, PhysRange, Run};
use memmap2::MmapMut;

use crate::host::{TestCpus, record, run_on};

pub const PAGE: u64 = 4096;
pub const HUGE: u64 = 2 << 20;
pub const CPUS: usize = 4;
pub const USER: std::ops::Range<u64> = 0x1_0000..1 << 38;
pub const KERNEL: u64 = 0xffff_ffc0_0000_0000;
pub const ARCHES: [Arch; 3] = [Arch::X86, Arch::Arm, Arch::RiscV];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arch {
    X86,
    Arm,
    RiscV,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Translation {
    pub memory: u64,
    pub size: u64,
    pub rights: Rights,
}

#[derive(Default)]
pub struct Cpu {
    root: u64,
    tlb: BTreeMap<u64, Translation>,
    pub flushes: usize,
    pub code_flushes: usize,
    pub cache_flushes: usize,
}

/// It lies behind the RAM, and goes with that.
pub struct Model {
    arch: Arch,
    ram: *mut u8,
    cpus: [Mutex<Cpu>; CPUS],
    pub interrupts: AtomicUsize,
    pub space: &'static KernelSpace<Sim>,
}

// SAFETY: the RAM is reached as a kernel's CPUs reach theirs.
unsafe impl Sync for Model {}

thread_local! {
    static CURRENT: Cell<Option<&'static Model>> = const { Cell::new(None) };
}

impl Model {
    fn current() -> &'static Self {
        CURRENT.get().expect("the thread has entered a machine")
    }

    pub fn cpu(&self, cpu: usize) -> MutexGuard<'_, Cpu> {
        self.cpus[cpu].lock().unwrap()
    }

    fn here() -> MutexGuard<'static, Cpu> {
        Self::current().cpu(TestCpus::id().get())
    }

    /// An MMU's accesses race with the kernel's by design, so these two are hidden from ThreadSanitizer.
    pub fn read(&self, address: u64) -> u64 {
        let value: u64;
        let word = self.ram.wrapping_add(address as usize).cast::<u64>();
        // SAFETY: the tests give aligned addresses in the RAM.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("mov {}, [{}]", out(reg) value, in(reg) word);
            #[cfg(not(target_arch = "x86_64"))]
            (value = std::sync::atomic::AtomicU64::from_ptr(word).load(SeqCst));
        }
        value
    }

    pub fn write(&self, address: u64, value: u64) {
        let word = self.ram.wrapping_add(address as usize).cast::<u64>();
        // SAFETY: as above.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("mov [{}], {}", in(reg) word, in(reg) value);
            #[cfg(not(target_arch = "x86_64"))]
            std::sync::atomic::AtomicU64::from_ptr(word).store(value, SeqCst);
        }
    }

    /// What user mode may do at `address`.
    pub fn walk(&self, root: u64, address: u64) -> Option<Translation> {
        let (mut table, mut inherited) = (root, u64::MAX);
        for level in (0..if self.arch == Arch::RiscV { 3 } else { 4 }).rev() {
            let size = PAGE << (9 * level);
            let entry = self.read(table + address / size % 512 * 8);
            let bit = |number: u32| entry >> number & 1 != 0;
            bit(0).then_some(())?;
            inherited &= entry;
            let (memory, is_page, [user, write, execute]) = match self.arch {
                Arch::X86 => (
                    entry & 0xf_ffff_ffff_f000,
                    level == 0 || bit(7),
                    [inherited & 4 != 0, inherited & 2 != 0, !bit(63)],
                ),
                Arch::Arm => (
                    entry & 0xffff_ffff_f000,
                    level == 0 || !bit(1),
                    [bit(6) && bit(10), !bit(7), !bit(54)],
                ),
                Arch::RiscV => {
                    (entry << 10 >> 20 << 12, entry & 0xe != 0, [bit(4) && bit(1), bit(2), bit(3)])
                }
            };
            if is_page {
                assert!(
                    memory % size == 0
                        && (self.arch != Arch::Arm || bit(53) && bit(11) && bit(1) == (level == 0))
                );
                let bits = u8::from(user) * (1 | u8::from(write) << 1 | u8::from(execute) << 2);
                return Some(Translation { memory, size, rights: Rights::from_bits_retain(bits) });
            }
            table = memory;
        }
        None
    }

    /// Makes the access on the running CPU, if that does not fault.
    fn try_access<R>(&self, address: u64, access: Rights, work: &impl Fn(u64) -> R) -> Option<R> {
        let mut cpu = Self::here();
        let cached =
            cpu.tlb.range(..=address).next_back().filter(|(at, it)| address - **at < it.size);
        let page = cached.map(|it| *it.1).or_else(|| {
            let absent = Translation { memory: 0, size: PAGE, rights: Rights::empty() };
            let page = self
                .walk(cpu.root, address)
                .or(Some(absent).filter(|_| self.arch == Arch::RiscV))?;
            cpu.tlb.insert(address & !(page.size - 1), page);
            Some(page)
        })?;
        page.rights.contains(access).then(|| work(page.memory + address % page.size))
    }

    /// No TLB allows more than the tables do.
    #[track_caller]
    pub fn assert_flushed(&self) {
        for cpu in (0..CPUS).map(|it| self.cpu(it)) {
            for (&at, cached) in cpu.tlb.iter().filter(|it| !it.1.rights.is_empty()) {
                let now = self
                    .walk(cpu.root, at)
                    .map(|it| Translation { rights: it.rights & cached.rights, ..it });
                assert_eq!(now, Some(*cached), "at {at:#x}");
            }
        }
    }
}

/// The platform of the machine that the thread has entered.
pub struct Sim;

impl Cpus for Sim {
    fn id() -> CpuId {
        TestCpus::id()
    }

    fn interrupter() -> Option<fn(CpuId) -> bool> {
        Some(|cpu| {
            let me = TestCpus::id().get();
            Model::current().interrupts.fetch_add(1, SeqCst);
            run_on(cpu.get(), 0);
            Model::current().space.serve();
            run_on(me, 0);
            true
        })
    }

    fn yield_now() {
        std::thread::yield_now();
    }
}

// SAFETY: `SMP` is set, and no handler runs under a lock.
unsafe impl Platform for Sim {
    type Cpus = Self;

    fn masked<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    fn may_block() -> bool {
        true
    }
}

// SAFETY: the TLBs are the model's.
unsafe impl Tlb for Sim {
    fn flush_here(stale: Stale<'_>) {
        let mut cpu = Model::here();
        cpu.flushes += 1;
        cpu.code_flushes += usize::from(stale == Stale::Code);
        cpu.cache_flushes += usize::from(stale == Stale::Caches);
        match stale {
            Stale::Pages(pages) => cpu
                .tlb
                .retain(|at, it| !pages.iter().any(|page| page.get().wrapping_sub(*at) < it.size)),
            _ => cpu.tlb.clear(),
        }
    }
}

// SAFETY: so are the registers, and nothing is executed or cached.
unsafe impl Mmu for Sim {
    fn tables(_: VirtAddr) -> Option<(PhysAddr, Format)> {
        let format = match Model::current().arch {
            Arch::X86 => Format::X86_64,
            Arch::Arm => Format::aarch64(48, 0x44_00ff)?,
            Arch::RiscV => Format::SV39,
        };
        Some((Self::loaded(), format))
    }

    fn loaded() -> PhysAddr {
        PhysAddr::new(Model::here().root)
    }

    unsafe fn load(root: PhysAddr, _: PhysAddr) {
        let mut cpu = Model::here();
        cpu.root = root.get();
        cpu.tlb.clear();
    }

    unsafe fn sync_code(_: *const [u8]) -> bool {
        Model::current().arch != Arch::RiscV
    }

    /// This x86 has no `clflush`.
    unsafe fn flush_cache(_: *const [u8]) -> bool {
        Model::current().arch != Arch::X86
    }
}

/// Everything in it is `'static` only until it is dropped.
pub struct Machine {
    pub frames: &'static Frames<Sim>,
    pub processes: &'static Processes<Sim>,
    pub model: &'static Model,
    free_at_start: u64,
    _memory: MmapMut,
}

impl Machine {
    pub fn new(arch: Arch, ram: Bytes) -> Self {
        Self::with_direct_map(arch, ram, ram)
    }

    pub fn with_direct_map(arch: Arch, ram: Bytes, mapped: Bytes) -> Self {
        let mut machine = Self::unstarted(arch, ram, mapped);
        // SAFETY: the host has nothing at those addresses of the model's.
        unsafe { machine.processes.init(USER.start, Bytes::new(USER.end - USER.start)) }.unwrap();
        machine.free_at_start = machine.free_frames();
        machine
    }

    /// The thread enters it, as CPU 0.
    pub fn unstarted(arch: Arch, size: Bytes, mapped: Bytes) -> Self {
        Self::unstarted_at(arch, size, mapped, |_| 0)
    }

    /// `base` gives the RAM's physical address from the host's.
    pub fn unstarted_at(arch: Arch, size: Bytes, mapped: Bytes, base: fn(usize) -> usize) -> Self {
        const ROOM: usize = 16 << 10;
        let mut memory = MmapMut::map_anon(size.get() as usize + 4 * ROOM).unwrap();
        let ram = memory.as_mut_ptr();
        /// # Safety
        ///
        /// The place is used once, and the result not after the machine.
        unsafe fn keep<T>(place: *mut u8, value: T) -> &'static mut T {
            assert!(size_of::<T>() <= ROOM);
            // SAFETY: the place is aligned, and has room.
            unsafe { (*place.cast::<std::mem::MaybeUninit<T>>()).write(value) }
        }
        let place = move |index: usize| ram.wrapping_add(size.get() as usize + index * ROOM);
        let base = base(ram.addr());
        let ram = ram.wrapping_sub(base);
        // SAFETY: the RAM is the allocator's alone, and no real CPU uses the tables.
        unsafe {
            let frames = &*keep(place(0), Frames::new());
            let space = &*keep(place(1), KernelSpace::new(frames));
            let processes = &*keep(place(2), Processes::new(space));
            let model = &*keep(
                place(3),
                Model { arch, ram, cpus: Default::default(), interrupts: 0.into(), space },
            );
            CURRENT.set(Some(model));
            run_on(0, 0);
            frames
                .init(
                    &mut [Region::usable(PhysRange::at(base as u64, size))],
                    Config::new(ram).cpus(CPUS).mapped_below(mapped),
                )
                .unwrap();
            frames.on_misuse(record);
            let root = frames.request(1).zeroed().alloc_raw().unwrap();
            (0..CPUS).for_each(|cpu| model.cpu(cpu).root = root.get());
            space.init_running(KERNEL, GIB).unwrap();
            Self { frames, processes, model, free_at_start: 0, _memory: memory }
        }
    }

    /// Makes the running thread one of this machine's CPUs.
    pub fn enter(&self, cpu: usize) {
        CURRENT.set(Some(self.model));
        run_on(cpu, 0);
    }

    pub fn free_frames(&self) -> u64 {
        self.frames.drain();
        self.frames.stats().free.get()
    }

    /// Takes frames until only `left` are free.
    pub fn leave_free(&self, left: u64) -> Vec<Run<'static, Sim>> {
        let mut all: Vec<_> = std::iter::from_fn(|| self.frames.alloc().ok()).collect();
        all.truncate(all.len().saturating_sub(left as usize));
        all
    }

    /// Leaves ones in every free frame.
    pub fn soil(&self) {
        // SAFETY: each frame is held.
        self.leave_free(0)
            .iter()
            .for_each(|it| unsafe { it.as_ptr().unwrap().as_mut() }.fill(0xff));
    }

    /// A process with that much anonymous memory, and its address.
    pub fn process(&self, size: Bytes) -> (Process<Sim>, u64) {
        let process = self.processes.create().unwrap();
        let start =
            process.map(Place::Anywhere, size, Rights::READ_WRITE, Source::Anonymous).unwrap();
        (process, start.get())
    }

    /// The running CPU switches to the process, and runs one of its instructions.
    pub fn access<R>(
        &self,
        process: &Process<Sim>,
        address: u64,
        access: Rights,
        work: impl Fn(u64) -> R,
    ) -> Result<R, Fault> {
        process.activate();
        for _ in 0..1_000_000 {
            match self.model.try_access(address, access, &work) {
                Some(result) => return Ok(result),
                None => process.fault(address, access)?,
            }
        }
        panic!("{address:#x} faults for ever");
    }

    pub fn load(&self, process: &Process<Sim>, address: u64) -> Result<u64, Fault> {
        self.access(process, address, Rights::READ, |at| self.model.read(at))
    }

    pub fn store(&self, process: &Process<Sim>, address: u64, value: u64) -> Result<(), Fault> {
        self.access(process, address, Rights::WRITE, |at| self.model.write(at, value))
    }

    /// Every frame is back, once the CPUs have left their processes.
    #[track_caller]
    pub fn assert_clean(&self) {
        for cpu in (0..CPUS).rev() {
            self.enter(cpu);
            self.processes.deactivate();
        }
        assert_eq!(self.free_frames(), self.free_at_start);
        self.frames.validate().unwrap();
        assert_eq!(crate::host::REPORTS.take(), []);
    }
}
