//! Memory that arrives after the start, and an allocator that changes its form.

use std::cell::RefCell;

use framewright::Purpose;
use framewright::map::RegionKind;
use framewright::platform::Local;
use framewright::{ClaimError, Config, Frames, GIB, InitError, KIB, MIB, PhysRange, map::Region};

use super::machine::*;

fn add(machine: &Machine, regions: &[Region]) -> Result<u64, InitError> {
    // SAFETY: the RAM is the machine's own.
    unsafe { machine.add(&mut regions.to_vec()) }.map(|added| added.get())
}

#[test]
fn reclaimable_memory_is_kept_until_its_kind_is_reclaimed_and_only_once() {
    let of = |kind, range| Region::new(frames(range), kind);
    let (loader, acpi) = (RegionKind::BootloaderReclaimable, RegionKind::AcpiReclaimable);
    let map = [
        of(loader, 600..1800),
        usable(512..2048),
        of(acpi, 1700..1900),
        of(RegionKind::AcpiNvs, 700..701),
    ];
    let machine: Machine = Machine::exact(&map);
    // SAFETY: nothing uses that memory.
    let reclaim = |kind| unsafe { machine.reclaim(kind) }.get();
    assert_eq!(machine.take_all().len(), 88 + 148);
    assert!(matches!(machine.claim(frames(1024..1025)), Err(ClaimError::NotManaged { .. })));
    let kinds =
        [RegionKind::Reserved, RegionKind::Usable, RegionKind::AcpiNvs, loader, loader, acpi, acpi];
    assert_eq!(kinds.map(reclaim), [0, 0, 0, 1099, 0, 200, 0]);
    assert_eq!((machine.count_pages(2 * MIB), machine.take_all().len()), (2, 1535));
    machine.assert_all_free();
}

#[test]
fn a_claim_may_span_two_additions_and_its_failures_change_nothing() {
    let machine: Machine = Machine::exact(&[usable(0..8)]);
    assert_eq!(add(&machine, &[usable(8..16)]), Ok(8));
    let claimed = machine.claim(frames(6..10)).unwrap();
    assert!(
        matches!(machine.claim(frames(4..7)), Err(ClaimError::Busy { address, .. }) if address == at(6))
    );
    assert!(
        matches!(machine.claim(frames(14..18)), Err(ClaimError::NotManaged { address, .. }) if address == at(16))
    );
    assert!(matches!(machine.claim(frames(7..18)), Err(ClaimError::NotManaged { .. })));
    assert!(matches!(machine.claim(frames(3..3)), Err(ClaimError::NotManaged { .. })));
    assert!(machine.claim(PhysRange::new(0, u64::MAX)).is_err());
    assert_eq!((claimed.range(), machine.free_frames()), (frames(6..10), 12));
    drop(claimed);
    assert_eq!(machine.request(16).alloc().unwrap().range(), frames(0..16));
    machine.assert_all_free();
}

#[test]
fn ram_that_is_added_twice_or_into_a_small_hole_is_counted_once() {
    let machine: Machine = Machine::exact(&[usable(512..600), usable(620..1024)]);
    let held = machine.claim(frames(590..600)).unwrap();
    assert_eq!(add(&machine, &[usable(512..1024)]), Ok(20));
    assert_eq!(add(&machine, &[usable(400..1100)]), Ok(112 + 76));
    assert_eq!(add(&machine, &[usable(400..1100)]), Ok(0));
    drop(held);
    assert_eq!(machine.take_all_anywhere().len(), 700);
    machine.assert_all_free();
}

#[test]
fn added_ram_holds_its_own_metadata_if_it_is_mapped_and_little_else_is_free() {
    let machine: Machine = Machine::unstarted(16 * MIB);
    assert_eq!(add(&machine, &[usable(0..9)]), Err(InitError::NotStarted));
    machine.start(&[usable(512..1024)], machine.config().mapped_below(8 * MIB)).unwrap();
    let low = machine.take_all();
    assert!((1020..1024).contains(&add(&machine, &[usable(1024..2048)]).unwrap()));
    assert!(
        !machine.take_all().iter().any(|it| it.start() < at(1024)) && machine.zones().count() == 1
    );
    drop(low);

    machine.ram.fill(frames(2048..4096), 0xa5);
    assert!(add(&machine, &[usable(2048..4096)]).unwrap() > 2040);
    assert!(machine.ram.bytes(frames(2048..4096)).iter().all(|&byte| byte == 0xa5));
    assert!(machine.request(2048).zeroed().alloc().is_err());
    // SAFETY: the RAM is there.
    unsafe {
        machine.raise_ceiling(16 * MIB);
        machine.raise_ceiling(MIB);
    }
    assert_eq!(machine.request(2048).zeroed().alloc().unwrap().range(), frames(2048..4096));

    let all = machine.take_all();
    let refusal = add(&machine, &[usable(8192..9000)]);
    assert!(matches!(refusal, Err(InitError::MetadataDoesNotFit { .. })));
    drop(all);
    machine.assert_all_free();
}

#[test]
fn a_single_owner_is_rebased_and_promoted_with_all_it_handed_out() {
    let (old, new, supplied) = (Ram::new(16 * MIB), Ram::new(16 * MIB), Ram::new(64 * KIB));
    for config in [Config::new(old.start()), Config::new(old.start()).metadata(supplied.all())] {
        let mut early = Frames::<Local<Smp>>::new();
        // SAFETY: the RAM is this allocator's alone.
        unsafe {
            early.init(&mut [usable(10..1000), usable(1200..2048)], config.cpus(2)).unwrap();
            early.add(&mut [usable(2048..4096)]).unwrap();
        }
        let (run, single) =
            (early.request(700).alloc_raw().unwrap(), early.alloc().unwrap().into_raw());
        early.set_emergency_reserve(5);
        assert_eq!(early.set_huge_reserve(2 * MIB, 1), Ok(1));
        early.add_reclaimer(|_| panic!("reclaim")).unwrap();
        let before = early.stats();
        // SAFETY: the copy stands for the same RAM at a new address, and the old one is wiped.
        unsafe {
            new.start().copy_from(old.start(), 16 << 20);
            old.fill(frames(0..4096), 0xff);
            early.rebase(new.start());
        }
        let shared = Frames::<Smp>::new();
        let unstarted = shared.adopt(Frames::new()).unwrap_err();
        shared.adopt(early).unwrap();
        assert!(shared.adopt(unstarted).is_err());
        let after = shared.stats();
        assert_eq!(
            (after.free, after.used, after.huge_reserve),
            (before.free, before.used, before.huge_reserve)
        );
        assert_eq!(shared.to_virt(at(1)).unwrap().as_ptr(), new.start().wrapping_add(4096));
        // SAFETY: both are held as plain addresses.
        unsafe { shared.free(run, 700).and(shared.free(single, 1)) }.unwrap();
        let all: Vec<_> = std::iter::from_fn(|| shared.request(1).no_wait().alloc().ok()).collect();
        assert_eq!(all.len() as u64, before.total.get() - 512 - 5);
        shared.validate().unwrap();
        assert!(
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| shared.alloc().is_ok()))
                .is_err()
        );
    }
}

#[test]
fn metadata_that_lies_right_after_the_supplied_memory_moves_with_the_direct_map() {
    let (old, new) = (Ram::new(16 * MIB), Ram::new(16 * MIB));
    let (mut early, map) = (Frames::<Local<Smp>>::new(), &mut [usable(1024..2048)]);
    let config = Config::new(old.start()).bands(&[]);
    let size = Frames::<Local<Smp>>::metadata_needed(map, &config).to_usize();
    // The supplied memory ends at frame 500, where the added RAM and its own metadata begin.
    let supplied =
        std::ptr::slice_from_raw_parts_mut(old.start().wrapping_add(500 * 4096 - size), size);
    // SAFETY: the RAM is this allocator's alone. The copy stands for it at a new address, and only the
    // supplied memory stays as it was.
    unsafe {
        early.init(map, config.metadata(supplied)).unwrap();
        let all = early.request(1024).alloc().unwrap();
        early.add(&mut [usable(500..1024)]).unwrap();
        drop(all);
        assert!(early.claim(frames(500..501)).is_err() && early.claim(frames(1023..1024)).is_ok());
        new.start().copy_from(old.start(), 16 << 20);
        old.fill(frames(500..4096), 0xff);
        early.rebase(new.start());
    }
    let all: Vec<_> = std::iter::from_fn(|| early.alloc().ok()).collect();
    assert_eq!(all.len() as u64, early.stats().total.get());
    early.validate().unwrap();
}

#[test]
fn whatever_the_metadata_held_before_makes_no_difference() {
    let outcome = |byte| {
        let (machine, room): (Machine, _) = (Machine::unstarted(16 * MIB), Ram::new(MIB));
        room.fill(PhysRange::at(0, MIB), byte);
        machine.start(&[usable(300..4000)], machine.config().metadata(room.all())).unwrap();
        let runs = [1, 512, 700, 3].map(|it| machine.request(it).alloc().unwrap());
        let figures = (machine.zero_idle(u64::MAX), machine.fragmentation(), machine.validate());
        (runs.each_ref().map(|it| it.start()), figures, machine.try_free(at(1500), 1))
    };
    assert_eq!([0xff, 0xa5, 0x01].map(outcome), [outcome(0); 3]);
}

#[test]
fn an_adoption_that_would_lose_a_reclaimer_is_refused_and_changes_nothing() {
    let (ram, shared, mut early) =
        (Ram::new(4 * MIB), Frames::<Smp>::new(), Frames::<Local<Smp>>::new());
    // SAFETY: the RAM is this allocator's alone.
    unsafe { early.init(&mut [usable(0..1024)], Config::new(ram.start())) }.unwrap();
    (0..5).for_each(|_| early.add_reclaimer(|_| 0.into()).unwrap());
    (0..4).for_each(|_| shared.add_reclaimer(|_| 0.into()).unwrap());
    early = shared.adopt(early).unwrap_err();
    assert!(early.alloc().is_ok() && shared.alloc().is_err());
    assert_eq!(std::iter::from_fn(|| shared.add_reclaimer(|_| 0.into()).ok()).count(), 4);
}

#[test]
#[cfg_attr(miri, ignore = "reads padding")]
fn a_new_allocator_is_all_zeroes_so_a_static_takes_no_room_in_the_image() {
    static FRAMES: Frames<Smp> = Frames::new();
    // SAFETY: nothing uses the static, and its padding is in the program's image like the rest.
    let byte = |index| unsafe { (&raw const FRAMES).cast::<u8>().add(index).read_volatile() };
    assert_eq!((0..size_of::<Frames<Smp>>()).find(|&index| byte(index) != 0), None);
}

#[test]
fn an_adoption_keeps_the_hooks_the_counts_and_the_memory_that_is_still_to_be_reclaimed() {
    thread_local!(static HEARD: RefCell<Vec<&'static str>> = const { RefCell::new(Vec::new()) });
    let (old, new) = (Ram::new(8 * MIB), Ram::new(8 * MIB));
    let (mut early, shared) = (Frames::<Local<Smp>>::new(), Frames::<Smp>::default());
    let dormant = |range| Region::new(frames(range), RegionKind::BootloaderReclaimable);
    let map = &mut [dormant(100..200), dormant(300..350), usable(512..2048)];
    early.on_misuse(record);
    early.on_out_of_memory(|_| HEARD.with_borrow_mut(|it| it.push("out")));
    early.set_watermark(500, |_| HEARD.with_borrow_mut(|it| it.push("low")));
    // SAFETY: the RAM is this allocator's alone, and the copy stands for it at a new address. No frame is
    // at the address that is freed.
    unsafe {
        early.init(map, Config::new(old.start())).unwrap();
        drop(early.request(900).alloc());
        early.request(40).purpose(Purpose::USER).alloc_raw().unwrap();
        assert!([(); 2].map(|()| early.free(at(1), 1)).iter().all(Result::is_err));
        assert!(shared.free(at(1), 1).is_err());
        new.start().copy_from(old.start(), 8 << 20);
        old.fill(frames(0..2048), 0xff);
        early.rebase(new.start());
        shared.adopt(early).unwrap();
        assert!(shared.free(at(1), 1).is_err());
        assert_eq!(shared.reclaim(RegionKind::BootloaderReclaimable).get(), 150);
    }
    assert_eq!((shared.stats().misuses, reports().len(), shared.peak().get()), (4, 3, 900));
    assert!(shared.purposes().eq([(Purpose::USER, 40.into())]));
    let all: Vec<_> = std::iter::from_fn(|| shared.alloc().ok()).collect();
    assert_eq!(
        (all.len() as u64 + 40, HEARD.take()),
        (shared.stats().total.get(), vec!["low", "out"])
    );
}

#[test]
#[cfg(target_pointer_width = "64")]
fn ram_that_is_added_in_touching_pieces_is_as_whole_as_if_it_came_at_once() {
    let machine: Machine = Machine::unstarted(8 * GIB);
    machine.start(&[Region::usable(PhysRange::at(MIB, 255 * MIB))], machine.config()).unwrap();
    for piece in 0..16 {
        let range = PhysRange::at(4 * GIB + piece * 128 * MIB, 128 * MIB);
        assert!(add(&machine, &[Region::usable(range)]).unwrap() > 32_700);
    }
    assert_eq!(machine.count_pages(GIB), 2);
    drop(machine.request(2 << 18).alloc().unwrap());
    machine.assert_all_free();
}

#[test]
fn a_walk_passes_a_block_that_another_cpu_is_reclaiming() {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    let loader = RegionKind::BootloaderReclaimable;
    for _ in 0..if cfg!(miri) { 1 } else { 200 } {
        let machine: Machine =
            Machine::exact(&[Region::new(frames(512..1000), loader), usable(1000..1024)]);
        let (walker, has_begun, is_done) =
            (&*machine, AtomicBool::new(false), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    has_begun.store(true, SeqCst);
                    assert!(walker.fragmentation().largest_run.get() <= 512);
                }
            });
            while !has_begun.load(SeqCst) {
                std::thread::yield_now();
            }
            // SAFETY: nothing uses that memory.
            let gained = unsafe { machine.reclaim(loader) }.get();
            is_done.store(true, SeqCst);
            assert_eq!(gained, 488);
        });
    }
}
