//! Memory that arrives after the start, and an allocator that changes its form.

use framewright::map::RegionKind;
use framewright::platform::Local;
use framewright::{ClaimError, Config, Frames, InitError, KIB, MIB, PhysRange, map::Region};

use crate::machine::*;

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
    assert_eq!(machine.take_all().len(), 700);
    machine.assert_all_free();
}

#[test]
fn added_ram_holds_its_own_metadata_unless_it_is_not_mapped() {
    let machine: Machine = Machine::unstarted(16 * MIB);
    assert_eq!(add(&machine, &[usable(0..9)]), Err(InitError::NotStarted));
    machine.start(&[usable(512..1024)], machine.config().mapped_below(8 * MIB)).unwrap();
    let low = || machine.take_all().iter().filter(|frame| frame.start() < at(1024)).count();
    let at_first = low();
    assert!((1020..1024).contains(&add(&machine, &[usable(1024..2048)]).unwrap()));
    assert_eq!((low(), machine.zones().count()), (at_first, 1));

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
