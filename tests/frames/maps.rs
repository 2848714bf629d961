//! Starting on the maps that real firmware gives.

use std::{iter, slice, thread};

use framewright::map::{self, RegionKind};
use framewright::platform::{Hosted, Platform};
use framewright::{
    AllocError, Bytes, Config, Frames, GIB, InitError, KIB, Lifetime, MIB, PhysAddr, PhysRange,
    map::Region,
};
use proptest::prelude::*;

use super::machine::*;

fn total(regions: &[Region]) -> u64 {
    let machine: Machine = Machine::exact(regions);
    machine.validate().unwrap();
    machine.stats().total.get()
}

fn e820(start: u64, size: u64, kind: u32) -> Region {
    Region::new(PhysRange::at(start, size), RegionKind::from_e820(kind))
}

#[test]
fn entries_that_meet_inside_a_frame_keep_that_frame() {
    assert_eq!(
        total(&[e820(0x10_0000, 0x1018, 1), e820(0x10_1018, 0x840, 1), e820(0x10_1858, 0x27a8, 1)]),
        4
    );
}

#[test]
fn unaligned_empty_and_unknown_entries_are_rounded_ignored_and_reserved() {
    let map = [
        e820(0x1fe4_1810, 0xe_e7f0, 1),
        e820(0x2e1_e000, 0, 1),
        e820(0x100_0000, 1 << 20, 2_954_887_168),
    ];
    assert_eq!(total(&map), 238);
}

#[test]
fn the_type_numbers_of_each_protocol_are_known() {
    use RegionKind::*;
    let e820 = [Reserved, Usable, Reserved, AcpiReclaimable, AcpiNvs, Bad, Reserved, Reserved];
    assert_eq!([0, 1, 2, 3, 4, 5, 6, 7].map(RegionKind::from_e820), e820);
    assert_eq!([0, 1, 2, 3, 4, 5, 6, 7].map(RegionKind::from_multiboot2), e820);
    let limine = [
        Usable,
        Reserved,
        AcpiReclaimable,
        AcpiNvs,
        Bad,
        BootloaderReclaimable,
        Reserved,
        Reserved,
    ];
    assert_eq!([0, 1, 2, 3, 4, 5, 6, 7].map(RegionKind::from_limine), limine);
    let uefi =
        [BootloaderReclaimable, BootloaderReclaimable, Usable, Bad, AcpiReclaimable, AcpiNvs];
    assert_eq!([3, 4, 7, 8, 9, 10].map(RegionKind::from_uefi), uefi);
    assert_eq!([0, 1, 2, 5, 6, 11, 14, 15, 1 << 31].map(RegionKind::from_uefi), [Reserved; 9]);
}

#[test]
fn an_exclusion_is_never_handed_out_or_written() {
    assert_eq!(total(&[e820(0x8000_0000, 0x7ef_b000, 1), e820(0x8000_0000, 0x8_0000, 2)]), 32_379);
    // At both ends, where metadata would otherwise go.
    let excluded = [frames(256..384), frames(1900..2048)];
    let machine: Machine = Machine::unstarted(8 * MIB);
    excluded.iter().for_each(|&range| machine.ram.fill(range, 0xa5));
    let map = [usable(256..2048), Region::reserved(excluded[0]), Region::reserved(excluded[1])];
    machine.start(&map, machine.config()).unwrap();
    let all: Vec<_> = iter::from_fn(|| machine.request(1).zeroed().alloc().ok()).collect();
    assert!(
        all.len() > 1500 && all.iter().all(|frame| (at(384)..at(1900)).contains(&frame.start()))
    );
    assert!(
        excluded.iter().all(|&range| machine.ram.bytes(range).iter().all(|&byte| byte == 0xa5))
    );
}

#[test]
fn a_thousand_entries_are_all_used_even_if_none_can_hold_the_metadata() {
    for (size, stride) in [(1, 2), (16, 32), (8, 100)] {
        let count = rounds(1000) as u64;
        let mut map: Vec<_> =
            (0..count).map(|i| usable(300 + i * stride..300 + i * stride + size)).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut map);
        assert_eq!(total(&map), count * size);

        let machine: Machine = Machine::carved(&map);
        let all = machine.take_all();
        assert!(all.iter().all(|frame| (frame.start().get() / FRAME - 300) % stride < size));
        assert!(all.len() as u64 >= count * size * 97 / 100, "{} of {count} x {size}", all.len());
        drop(all);
        machine.assert_all_free();
    }
}

#[test]
fn holes_cost_no_metadata() {
    let needed = |map: &mut [Region]| Frames::<Smp>::metadata_needed(map, &Config::at_offset(0));
    let ram = |start: Bytes| Region::usable(PhysRange::at(start, GIB));
    let plain = needed(&mut [ram(8 * GIB)]);
    assert_eq!(
        needed(&mut [ram(8 * GIB), Region::reserved(PhysRange::at(256 * GIB, 16 * MIB))]),
        plain
    );
    assert_eq!(needed(&mut [ram(256 * GIB)]), plain);
    assert!(needed(&mut [ram(8 * GIB), ram(256 * GIB)]) <= 2 * plain);
    assert!(plain.get() < GIB.get() / FRAME * 3 / 2);
}

#[test]
#[cfg(target_pointer_width = "64")]
#[cfg_attr(miri, ignore = "needs sparse memory")]
fn nothing_above_the_mapped_ceiling_is_touched() {
    let machine: Machine = Machine::unstarted(4 * GIB);
    machine.start(&[Region::usable(PhysRange::at(0, 128 * GIB))], machine.config()).unwrap();
    for request in [machine.request(1), machine.request(5), machine.request_page(2 * MIB)] {
        for lifetime in [Lifetime::Unmovable, Lifetime::Reclaimable] {
            assert!(request.lifetime(lifetime).alloc().unwrap().as_ptr().is_some());
        }
        assert!(request.lifetime(Lifetime::Movable).alloc().unwrap().as_ptr().is_none());
    }
    let high = machine.request(1).anywhere().alloc().unwrap();
    assert!(
        high.start() >= (4 * GIB).into()
            && high.as_ptr().is_none()
            && machine.to_virt(high.start()).is_none()
    );
    assert!(machine.request(3).zeroed().alloc().unwrap().range().end() <= (4 * GIB).into());
    assert!(machine.request(1).zeroed().anywhere().alloc().unwrap().as_ptr().is_some());
    assert!(machine.request(1).mapped().alloc().unwrap().as_ptr().is_some());
    assert!(machine.request_page(8 * GIB).mapped().alloc().is_err());
    drop(high);
    assert_eq!(machine.count_pages(GIB), 127);
}

#[test]
#[cfg(target_pointer_width = "64")]
#[cfg_attr(miri, ignore = "needs sparse memory")]
fn one_run_of_more_than_two_billion_frames_works() {
    let machine: Machine =
        Machine::exact(&[Region::usable(PhysRange::at(4 * GIB, 12 * framewright::TIB))]);
    let all = machine.request(3 << 30).alloc().unwrap();
    assert_eq!((machine.free_frames(), machine.stats().used.get()), (0, 3 << 30));
    let (head, tail) = all.split((1 << 31) + 5).unwrap();
    assert_eq!(machine.try_free(tail.start() + GIB, 1), Err(framewright::MisuseKind::Interior));
    drop((head, tail, reports()));
    assert_eq!(machine.fragmentation().largest_run.get(), 3 << 30);
    machine.assert_all_free();
}

#[test]
fn metadata_spoils_as_few_huge_pages_as_it_can() {
    // The ragged range has room for it, though it is neither the highest nor the largest.
    let ragged: Machine = Machine::carved(&[usable(600..1000), usable(2048..8192)]);
    assert_eq!(ragged.count_pages(2 * MIB), 12);
    let whole: Machine = Machine::carved(&[usable(0..8192)]);
    assert_eq!(whole.count_pages(2 * MIB), 15);
    assert_eq!(8192 - whole.stats().total.get(), whole.stats().metadata.get().div_ceil(FRAME));
    // The first MiB is the last resort.
    let low: Machine = Machine::carved(&[usable(0..159), usable(512..1024)]);
    assert!(low.claim(frames(0..159)).is_ok());
}

#[test]
fn a_kernel_that_covers_nearly_all_ram_leaves_the_rest() {
    let kernel = Region::reserved(PhysRange::new(0x10_0000, 0x1094_dc20));
    let map = [e820(0, 0x9_fc00, 1), e820(0x10_0000, 0x7ee_0000, 1), kernel];
    assert_eq!(total(&map), 159);
    let machine: Machine = Machine::carved(&map);
    assert!((150..159).contains(&machine.take_all().len()));
}

#[test]
fn a_start_that_cannot_work_says_why_and_can_be_tried_again() {
    let machine: Machine = Machine::unstarted(4 * MIB);
    let (config, map) = (machine.config(), [usable(0..1024)]);
    assert_eq!(machine.alloc().unwrap_err(), AllocError::NotStarted);
    assert_eq!(machine.start(&[], config), Err(InitError::NoMemory));
    assert_eq!(machine.start(&[e820(100, 4096, 1)], config), Err(InitError::NoMemory));
    assert_eq!(
        machine.start(&map, config.bands(&[PhysAddr::new(0); 9])),
        Err(InitError::TooManyBands)
    );
    let askew = Config::new(machine.ram.start().wrapping_add(8));
    assert_eq!(machine.start(&map, askew), Err(InitError::MisalignedDirectMap));
    assert_eq!(machine.start(&[e820(0, u64::MAX, 1)], config), Err(InitError::TooMuchMemory));

    let small = Ram::new(KIB);
    for (config, room) in
        [(config.metadata(small.all()), KIB), (config.mapped_below(0), Bytes::new(0))]
    {
        let error = machine.start(&map, config).unwrap_err();
        let InitError::MetadataDoesNotFit { needed, available, .. } = error else {
            panic!("{error}")
        };
        assert_eq!(
            (needed, available),
            (Frames::<Smp>::metadata_needed(&mut map.clone(), &config), room)
        );
        assert!(error.to_string().contains(&format!("needs {needed}, but only {available}")));
    }
    machine.start(&map, config).unwrap();
    let held = machine.alloc().unwrap();
    assert_eq!(machine.start(&map, config), Err(InitError::AlreadyStarted));
    drop(held);
    machine.assert_all_free();
}

#[test]
fn exactly_the_metadata_that_is_said_to_be_needed_is_enough_at_any_alignment() {
    for offset in [0, 1, 63, 127] {
        let (machine, map): (Machine, _) = (Machine::unstarted(4 * MIB), [usable(3..1000)]);
        let needed = Frames::<Smp>::metadata_needed(&mut map.clone(), &machine.config()).get();
        let room = Ram::new(Bytes::new(needed + 256));
        room.fill(PhysRange::at(0, needed + 256), 0xa5);
        let memory = std::ptr::slice_from_raw_parts_mut(
            room.start().wrapping_add(offset as usize),
            needed as usize,
        );
        machine.start(&map, machine.config().metadata(memory)).unwrap();
        assert_eq!(machine.take_all().len(), 997);
        machine.assert_all_free();
        let edges = [PhysRange::new(0, offset), PhysRange::new(offset + needed, needed + 256)];
        assert!(edges.iter().all(|&edge| room.bytes(edge).iter().all(|&byte| byte == 0xa5)));
    }
}

#[test]
fn the_map_may_lie_in_the_ram_that_metadata_is_carved_from() {
    let map: Vec<_> = (0..100).map(|i| usable(256 + 7 * i..256 + 7 * i + 7)).rev().collect();
    let elsewhere: Machine = Machine::carved(&map);
    for frame in [256, 955, 953] {
        let machine: Machine = Machine::unstarted(4 * MIB);
        let place = machine.ram.start().wrapping_add((frame * FRAME) as usize).cast::<Region>();
        // SAFETY: the list fits in the RAM there, and nothing else uses it yet.
        let inside = unsafe {
            place.copy_from(map.as_ptr(), map.len());
            machine.init(slice::from_raw_parts_mut(place, map.len()), machine.config()).unwrap();
            slice::from_raw_parts(place, map.len())
        };
        assert!(inside.iter().rev().eq(&map), "the map was overwritten");
        assert_eq!(machine.take_all().len() as u64, elsewhere.free_frames());
    }
}

/// The RAM at address 0 is only pretended, and `poison` would read and write it.
#[cfg(not(feature = "poison"))]
#[test]
fn the_frame_at_the_null_pointer_and_a_claimed_one_are_never_handed_out() {
    let (machine, metadata): (Machine, _) = (Machine::unstarted(KIB), Ram::new(64 * KIB));
    machine.start(&[usable(0..100)], Config::at_offset(0).metadata(metadata.all())).unwrap();
    let start_page = machine.claim(PhysRange::at(0x8000, 1)).unwrap();
    let all = machine.take_all();
    assert_eq!(all.len(), 98);
    assert!(
        all.iter().all(|frame| frame.as_ptr().is_some() && frame.start() != start_page.start())
    );
    assert_eq!(machine.try_free(at(0), 1), Err(framewright::MisuseKind::Foreign));
}

#[test]
fn frames_of_every_size_work_in_a_small_pool_or_say_what_they_need() {
    fn served<P: Platform>(size: Bytes) -> Result<usize, InitError> {
        let machine = Machine::<P>::unstarted(size);
        machine.start(&[Region::usable(PhysRange::at(0, size))], machine.config().cpus(1))?;
        let count = machine.take_all().len();
        machine.assert_all_free();
        Ok(count)
    }
    assert_eq!(served::<Smp>(100 * KIB), Ok(24));
    assert_eq!(served::<Hosted<TestCpus, 16384>>(100 * KIB), Ok(5));
    let error = served::<Hosted<TestCpus, 65536>>(100 * KIB);
    assert!(
        matches!(error, Err(InitError::MetadataDoesNotFit { needed, available, .. }) if needed > available)
    );
    assert_eq!(served::<Hosted<TestCpus, 65536>>(MIB), Ok(15));
    assert!(served::<Hosted<TestCpus, 256>>(16 * KIB).unwrap() >= 54);
}

#[test]
#[cfg_attr(miri, ignore = "too large")]
fn a_map_of_many_small_ranges_starts_with_its_metadata_in_pieces() {
    for (frames, stride, count) in [(1, 2, 3000), (2, 80, 500), (5, 80, 900), (16, 256, 2000)] {
        for (cpus, last) in [(1, frames), (4, frames), (8, 64)] {
            let range = |i: u64| {
                PhysRange::at((i * stride) << 12, if i == count { last } else { frames } * 4 * KIB)
            };
            let map: Vec<_> = (1..=count).map(|i| Region::usable(range(i))).collect();
            let machine: Machine = Machine::unstarted(((count + 1) * stride + 64) * 4 * KIB);
            machine.start(&map, machine.config().cpus(cpus)).unwrap();
            assert!(
                machine.free_frames() > count * frames * 8 / 10,
                "{frames} frames, {cpus} CPUs"
            );
            machine.assert_all_free();
        }
    }
}

#[test]
#[cfg_attr(any(miri, sanitized), ignore = "these add to every stack frame")]
fn a_map_of_169_entries_starts_on_a_small_stack() {
    let map: Vec<_> =
        (0..169).rev().map(|i| e820(i << 17, 1 << 17, [1, 1, 3, 1, 2][i as usize % 5])).collect();
    let machine: Machine = Machine::unstarted(32 * MIB);
    thread::scope(|scope| {
        let start = || machine.start(&map, machine.config());
        thread::Builder::new()
            .stack_size(16 << 10)
            .spawn_scoped(scope, start)
            .unwrap()
            .join()
            .unwrap()
            .unwrap();
    });
    assert!(machine.free_frames() > 3200);
}

fn raw_map() -> impl Strategy<Value = Vec<Region>> {
    let kind = prop_oneof![5 => Just(1u32), 2 => 2..7u32];
    let region =
        (0..4000u64, 0..900u64, kind).prop_map(|(start, size, kind)| e820(start, size, kind));
    prop::collection::vec(region, 0..24)
}

proptest! {
    #![proptest_config(crate::seeded::config(500))]

    #[test]
    fn the_cleaner_agrees_with_a_byte_by_byte_model(mut map in raw_map()) {
        let is_usable = |byte: u64| {
            let over = map.iter().filter(|it| (it.range().start().get()..it.range().end().get()).contains(&byte));
            let mut kinds = over.map(|region| region.kind()).peekable();
            kinds.peek().is_some() && kinds.all(|kind| kind == RegionKind::Usable)
        };
        let expected: Vec<_> = (0..80).filter(|frame| (frame * 64..frame * 64 + 64).all(is_usable)).collect();
        let clean = map::usable(&mut map, Bytes::new(64)).map(|region| region.range());
        let found: Vec<_> = clean.flat_map(|range| range.start().get() / 64..range.end().get() / 64).collect();
        prop_assert_eq!(found, expected);
    }

    #[test]
    fn no_map_panics(edges in prop::collection::vec((0..64u32, 0..3u64, 0..64u32, 0..4u32), 0..8)) {
        let region = |&(shift, less, size, kind): &(u32, u64, u32, u32)| e820((u64::MAX >> shift).saturating_sub(less), 1 << size, kind);
        let map: Vec<_> = edges.iter().map(region).collect();
        let (machine, metadata): (Machine, _) = (Machine::unstarted(KIB), Ram::new(MIB));
        if machine.start(&map, machine.config().mapped_below(0).metadata(metadata.all())).is_ok() {
            drop((machine.alloc().unwrap(), machine.request_page(2 * MIB).alloc(), machine.fragmentation()));
            machine.assert_all_free();
        }
    }
}

#[test]
fn a_map_that_calls_the_allocator_itself_usable_is_refused() {
    let ram = Ram::new(4 * MIB);
    let place = ram.start().wrapping_add(1 << 20).cast::<Frames<Smp>>();
    // SAFETY: the allocator fits there, and the map that is accepted leaves it out.
    unsafe {
        place.write(Frames::new());
        let error = (*place).init(&mut [usable(0..1024)], Config::new(ram.start())).unwrap_err();
        assert!(
            matches!(error, InitError::AllocatorInUsableRam { address, .. } if (at(256)..at(257)).contains(&address))
        );
        assert!(error.to_string().contains("reserve the kernel"));
        let map = &mut [usable(0..1024), Region::reserved(frames(256..260))];
        (*place).init(map, Config::new(ram.start())).unwrap();
    }
}

#[test]
fn a_direct_map_that_would_wrap_is_refused() {
    let (machine, metadata): (Machine, _) = (Machine::unstarted(KIB), Ram::new(4 * MIB));
    let config = Config::at_offset((1usize << 30).wrapping_neg()).metadata(metadata.all());
    let map = [Region::usable(PhysRange::new(1020 * MIB, 2 * GIB))];
    assert_eq!(machine.start(&map, config), Err(InitError::DirectMapWraps));
    machine.start(&map, config.mapped_below(GIB)).unwrap();
}

#[test]
fn three_single_frames_start() {
    let machine: Machine = Machine::carved(&[0, 256, 512].map(|it| usable(it..it + 1)));
    assert_eq!(machine.take_all().len() as u64 + machine.stats().metadata.get().div_ceil(FRAME), 3);
}
