//! Shared memory, pagers, and memory that the kernel gives.

use std::sync::{Mutex, OnceLock};

use framewright::paging::{MemoryType, Rights};
use framewright::vm::{Fault, Pager, Place, Process, Source, VmError};
use framewright::{Bytes, GIB, KIB, MIB, PhysRange, SharedRun};

use super::machine::{Arch, HUGE, Machine, PAGE, Sim};
use super::shadow::{File, numbered};

const DATA: Rights = Rights::READ_WRITE;

#[test]
fn shared_memory_outlives_its_handle_and_its_first_process() {
    let machine = Machine::new(Arch::X86, 8 * MIB);
    let (parent, object) =
        (machine.processes.create().unwrap(), machine.processes.anonymous(100 * GIB).unwrap());
    let start = parent
        .map(Place::Anywhere, 8 * KIB, DATA, Source::Shared(&object, 99 * GIB))
        .unwrap()
        .get();
    for (size, offset) in [(2 * GIB, 99 * GIB), (KIB, KIB), (8 * KIB, Bytes::new(u64::MAX - 4095))]
    {
        assert_eq!(
            parent.map(Place::Anywhere, size, DATA, Source::Shared(&object, offset)),
            Err(VmError::BadRange)
        );
    }
    drop(object);
    let child = parent.fork().unwrap();
    machine.store(&parent, start + PAGE, 4).unwrap();
    drop(parent);
    assert_eq!((machine.load(&child, start + PAGE), child.stats().shared.get()), (Ok(4), 1));
    drop(child);
    machine.assert_clean();
}

/// Notes each call, and uses the process in it, which it could not under any of that one's locks. A change of
/// another area does not make the fault ask again.
#[derive(Default)]
struct Watched {
    file: File,
    calls: Mutex<Vec<String>>,
    process: OnceLock<&'static Process<Sim>>,
}

impl Watched {
    fn note(&self, call: String) {
        self.process
            .get()
            .unwrap()
            .map(Place::Anywhere, KIB, Rights::empty(), Source::Anonymous)
            .unwrap();
        self.calls.lock().unwrap().push(call);
    }
}

impl Pager<Sim> for Watched {
    fn page(
        &self,
        key: usize,
        offset: Bytes,
        writes: bool,
    ) -> Result<SharedRun<'static, Sim>, Fault> {
        self.note(format!("{key} {} {writes}", offset.get() / PAGE));
        self.file.page(key, offset, writes)
    }

    fn release(&self, key: usize) {
        self.note(format!("{key} ends"));
    }
}

#[test]
fn a_pager_hears_of_each_first_write_with_no_lock_held() {
    let machine = Machine::new(Arch::RiscV, 8 * MIB);
    let (pager, process): (&Watched, _) =
        (Box::leak(Box::default()), &*Box::leak(Box::new(machine.processes.create().unwrap())));
    pager.process.set(process).unwrap();
    *pager.file.0.lock().unwrap() = (0..3).map(|it| numbered(&machine, it, 1)).collect();
    let object = machine.processes.paged(pager, 7, 16 * KIB, DATA).unwrap();
    let map = |at: u64, rights, source| {
        process.map(Place::At(at.into()), 12 * KIB, rights, source).map(|it| it.get())
    };
    let shared = map(1 << 20, DATA, Source::Shared(&object, 4 * KIB)).unwrap();
    let private = map(2 << 20, DATA, Source::Private(&object, Bytes::new(0))).unwrap();
    assert_eq!(
        map(3 << 20, Rights::READ_EXECUTE, Source::Private(&object, Bytes::new(0))),
        Err(VmError::Forbidden)
    );
    drop(object);
    assert_eq!(
        (machine.load(process, shared), machine.load(process, shared + 2 * PAGE)),
        (Ok(1), Err(Fault::Unavailable))
    );
    machine.store(process, shared, 10).unwrap();
    machine.store(process, private + 2 * PAGE, 20).unwrap();
    assert_eq!(
        [private + PAGE, shared + PAGE].map(|it| machine.load(process, it)),
        [Ok(10), Ok(2)]
    );
    process.unmap(shared, 4 * MIB).unwrap();
    assert_eq!(
        *pager.calls.lock().unwrap(),
        ["7 1 false", "7 3 false", "7 1 true", "7 2 false", "7 1 false", "7 2 false", "7 ends"]
    );
    assert!(pager.file.0.lock().unwrap().iter().all(SharedRun::is_unique));
}

#[test]
fn a_read_only_run_can_be_written_only_in_private() {
    let machine = Machine::new(Arch::Arm, 8 * MIB);
    let process = machine.processes.create().unwrap();
    let object = machine.processes.frames_object(numbered(&machine, 5, 2), Rights::READ).unwrap();
    let map =
        |rights, source| process.map(Place::Anywhere, 8 * KIB, rights, source).map(|it| it.get());
    assert_eq!(map(DATA, Source::Shared(&object, Bytes::new(0))), Err(VmError::Forbidden));
    let shared = map(Rights::READ, Source::Shared(&object, Bytes::new(0))).unwrap();
    assert_eq!(process.protect(shared, 4 * KIB, DATA), Err(VmError::Forbidden));
    let private = map(DATA, Source::Private(&object, Bytes::new(0))).unwrap();
    machine.store(&process, private + PAGE + 8, 1).unwrap();
    let words = [private + PAGE, private + PAGE + 8, shared + PAGE + 8]
        .map(|it| machine.load(&process, it).unwrap());
    assert_eq!((words, process.resident().get()), ([6, 1, 0], 1));
    drop((process, object));
    machine.assert_clean();
}

#[test]
fn ordinary_memory_that_the_direct_map_lacks_is_never_touched_by_the_kernel() {
    let machine = Machine::new(Arch::Arm, 8 * MIB);
    let process = machine.processes.create().unwrap();
    // SAFETY: nothing is read or written there.
    let flash = unsafe {
        machine.processes.physical(PhysRange::at(GIB, MIB), MemoryType::WriteBack, Rights::all())
    }
    .unwrap();
    assert_eq!(
        process.map(Place::Anywhere, MIB, DATA, Source::Private(&flash, Bytes::new(0))),
        Err(VmError::Forbidden)
    );
    let start =
        process.map(Place::Anywhere, MIB, DATA, Source::Shared(&flash, Bytes::new(0))).unwrap();
    assert_eq!(
        [process.copy_from(start, &mut [0]), process.copy_to(start, &[0])],
        [Err(Fault::Forbidden); 2]
    );
}

#[test]
fn a_device_gets_huge_pages_and_is_never_copied() {
    let machine = Machine::new(Arch::X86, 8 * MIB);
    let process = machine.processes.create().unwrap();
    // SAFETY: nothing is read or written there.
    let device = |range| unsafe { machine.processes.physical(range, MemoryType::Device, DATA) };
    assert_eq!(device(PhysRange::at(MIB, 4 * KIB)).err(), Some(VmError::IsRam));
    assert_eq!(
        [PhysRange::at(GIB, KIB), PhysRange::at(1 << 52, MIB)].map(|it| device(it).err()),
        [Some(VmError::BadRange); 2]
    );
    let object = device(PhysRange::at(GIB, 3 * MIB)).unwrap();
    assert_eq!(
        process.map(Place::Anywhere, MIB, DATA, Source::Private(&object, Bytes::new(0))),
        Err(VmError::Forbidden)
    );
    let start = process
        .map(Place::Anywhere, 3 * MIB, DATA, Source::Shared(&object, Bytes::new(0)))
        .unwrap()
        .get();
    let reach =
        |offset| machine.access(&process, start + offset, Rights::WRITE, |at| at - GIB.get());
    assert_eq!([reach(PAGE), reach(HUGE + PAGE)], [Ok(PAGE), Ok(HUGE + PAGE)]);
    assert_eq!(
        [0, HUGE + PAGE].map(|it| process.page_at(start + it).unwrap().size),
        [2 * MIB, 4 * KIB]
    );
    assert_eq!(
        (process.copy_from(start, &mut [0]), process.resident().get()),
        (Err(Fault::Forbidden), 0)
    );
    process.unmap(start, 4 * KIB).unwrap();
    assert_eq!((reach(0), reach(5 * PAGE)), (Err(Fault::Unmapped), Ok(5 * PAGE)));
    drop((process, object));
    machine.assert_clean();
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_framebuffer_leaves_alone_a_process_that_lies_where_the_direct_map_would_have_it() {
    use framewright::TIB;
    use framewright::paging::Mmu;

    // An identity map, so the alias of a low address would be that address.
    let machine = Machine::unstarted_at(Arch::X86, 16 * MIB, 256 * TIB, |host| host);
    // SAFETY: the host has nothing at those addresses of the model's.
    unsafe { machine.processes.init(0, GIB) }.unwrap();
    let (process, page) = (machine.processes.create().unwrap(), 9 * HUGE);
    process.map(Place::At(page.into()), HUGE, DATA, Source::Anonymous).unwrap();
    machine.store(&process, page, 1).unwrap();
    let translation = || machine.model.walk(Sim::loaded().get(), page).unwrap();
    let before = translation();
    // SAFETY: nothing is at that address, and nothing uses the mapping.
    drop(unsafe { machine.model.space.map_framebuffer(PhysRange::at(page, MIB)) }.unwrap());
    assert_eq!((translation(), before.size), (before, HUGE));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_new_memory_type_empties_every_cpus_caches_once_if_lines_cannot_be_flushed() {
    use framewright::TIB;
    use framewright::paging::{Attributes, PageSizes, Plan};
    use framewright::vm::{PageTables, RangeMapper};

    // An identity map, which is given the framebuffer in small pages.
    let machine = Machine::unstarted_at(Arch::X86, 16 * MIB, 256 * TIB, |host| host);
    let (space, pixels) = (machine.model.space, PhysRange::at(9 * HUGE, MIB));
    let plan = Plan::new(9 * HUGE, pixels, PageSizes::X86_64).unwrap();
    // SAFETY: nothing is at that address, and nothing uses either mapping.
    unsafe {
        let tables = PageTables::running(machine.frames, 0).unwrap();
        RangeMapper::new(tables, machine.frames, space)
            .map_plan(&plan, Attributes::new(DATA))
            .unwrap();
        drop(space.map_framebuffer(pixels).unwrap());
    }
    assert_eq!([0, 1, 2, 3].map(|cpu| machine.model.cpu(cpu).cache_flushes), [1; 4]);
}
