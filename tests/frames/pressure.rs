//! Reserves, reclaimers, hooks and stress.

use std::cell::{Cell, RefCell};
use std::iter;

use framewright::{
    AllocError, CpuId, FrameCount, GIB, KIB, MIB, PhysRange, ReclaimerError, Run, map::Region,
};

use super::machine::*;

thread_local! {
    static MACHINE: Cell<Option<&'static Machine>> = const { Cell::new(None) };
    static PAGE_CACHE: RefCell<Vec<Run<'static, Smp>>> = const { RefCell::new(Vec::new()) };
    static HEARD: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

fn evict(wanted: FrameCount) -> FrameCount {
    HEARD.with_borrow_mut(|heard| heard.push(wanted.get()));
    let pages = PAGE_CACHE
        .with_borrow_mut(|all| all.split_off(all.len().saturating_sub(wanted.get() as usize)));
    FrameCount::new(pages.len() as u64)
}

fn with_full_page_cache(blocks: u64) -> &'static Machine {
    let machine = Machine::of_blocks(blocks).leak();
    MACHINE.set(Some(machine));
    PAGE_CACHE.set(machine.take_all());
    machine
}

#[test]
fn reclaimers_are_asked_for_more_each_round_until_the_request_is_served() {
    let machine = with_full_page_cache(4);
    machine.add_reclaimer(evict).unwrap();
    // A thousandth of the frames.
    let _frames = [(); 2].map(|()| machine.alloc().unwrap());
    assert_eq!(HEARD.take(), [2]);
    PAGE_CACHE.with_borrow_mut(|pages| pages.sort_by_key(|page| page.start().get() / FRAME % 2));
    let _pair = machine.request(2).alloc().unwrap();
    assert_eq!(HEARD.take(), [2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]);
    PAGE_CACHE.take();
}

#[test]
fn no_reclaimer_runs_for_a_request_that_cannot_wait_or_can_never_be_served() {
    let machine = with_full_page_cache(1);
    machine.add_reclaimer(evict).unwrap();
    assert!(machine.request(1).no_wait().alloc().is_err() && machine.request(513).alloc().is_err());
    MAY_BLOCK.set(false);
    assert!(machine.alloc().is_err());
    assert_eq!(HEARD.take(), []);
    PAGE_CACHE.take();
}

#[test]
fn reclaim_is_bounded_and_stops_without_progress() {
    for (claims, calls) in [((|_| FrameCount::new(0)) as fn(_) -> _, 1), (|wanted| wanted, 32)] {
        let machine = with_full_page_cache(1);
        machine.add_reclaimer(|_| evict(FrameCount::new(0))).unwrap();
        machine.add_reclaimer(claims).unwrap();
        assert!(machine.alloc().is_err());
        assert_eq!(HEARD.take().len(), calls);
        assert_eq!(iter::from_fn(|| machine.add_reclaimer(evict).ok()).count(), 6);
        assert!(machine.add_reclaimer(evict).unwrap_err().to_string().contains("eight"));
        PAGE_CACHE.take();
    }
}

#[test]
fn a_reclaimer_that_allocates_is_not_entered_again_but_the_next_one_is() {
    let machine = with_full_page_cache(1);
    let needs_a_buffer = |wanted| {
        HEARD.with_borrow_mut(|heard| heard.push(0));
        drop(MACHINE.get().unwrap().alloc().unwrap());
        wanted
    };
    machine.add_reclaimer(needs_a_buffer).unwrap();
    machine.add_reclaimer(evict).unwrap();
    assert!(machine.alloc().is_ok());
    assert_eq!(HEARD.take(), [0, 1]);
    PAGE_CACHE.take();
}

#[test]
fn only_critical_requests_take_the_emergency_reserve_and_frees_restore_it_first() {
    let machine: Machine = Machine::exact(&[usable(250..1024)]);
    assert_eq!(machine.set_emergency_reserve(5000).get(), 774);
    assert_eq!(machine.set_emergency_reserve(8).get(), 8);
    let mut all = machine.take_all();
    assert_eq!((all.len(), machine.free_frames()), (766, 8));
    assert!(machine.request(2).alloc().is_err());
    let rescued: Vec<_> = iter::from_fn(|| machine.request(1).critical().alloc().ok()).collect();
    assert_eq!(rescued.len(), 8);
    all.drain(..8);
    assert!(machine.alloc().is_err());
    drop(rescued);
    assert_eq!(machine.take_all().len(), 8);
    machine.set_emergency_reserve(0);
    assert_eq!(machine.take_all().len(), 16);
}

#[test]
fn the_emergency_reserve_lies_in_mapped_memory() {
    let machine: Machine =
        Machine::exact_with(&[usable(512..2048)], |config| config.mapped_below(at(1024)));
    machine.set_emergency_reserve(4);
    let _all = machine.take_all_anywhere();
    assert!(machine.request(1).zeroed().critical().alloc().is_ok());
}

#[test]
fn the_emergency_reserve_waits_for_mapped_memory_that_is_in_use() {
    let machine: Machine =
        Machine::exact_with(&[usable(512..2048)], |config| config.mapped_below(at(1024)));
    let mut mapped = machine.take_all();
    assert_eq!(machine.set_emergency_reserve(4).get(), 4);
    mapped.drain(..4);
    assert!(machine.alloc().is_err(), "the frees restore the reserve");
    assert!(machine.request(1).critical().alloc().is_ok());
    assert_eq!(machine.take_all_anywhere().len(), 1024);
}

#[test]
fn the_huge_reserve_lies_in_mapped_memory() {
    let machine: Machine =
        Machine::exact_with(&[usable(512..4096)], |config| config.mapped_below(at(2560)));
    assert_eq!(machine.set_huge_reserve(2 * MIB, 2), Ok(2));
    let small = machine.take_all();
    assert_eq!(small.len(), 1024);
    // The second round needs the pages that the first one freed.
    for _ in 0..2 {
        let _pages = [(); 2].map(|()| machine.request_page(2 * MIB).alloc().unwrap());
        assert!(machine.request_page(2 * MIB).alloc().is_err());
        assert_eq!(machine.stats().huge_reserve.get(), 0);
    }
}

#[test]
fn a_large_huge_reserve_leaves_half_of_mapped_memory() {
    let machine: Machine =
        Machine::exact_with(&[usable(512..8192)], |config| config.mapped_below(at(2560)));
    assert_eq!(machine.set_huge_reserve(2 * MIB, 10), Ok(10));
    assert_eq!(machine.take_all().len(), 1024);
}

#[test]
fn the_watermark_hook_hears_once_of_each_fall() {
    let machine = Machine::of_blocks(2);
    machine.set_watermark(100, |free| HEARD.with_borrow_mut(|heard| heard.push(free.get())));
    let most = machine.request(924).alloc().unwrap();
    assert_eq!(HEARD.take(), []);
    let more = [(); 2].map(|()| machine.request(10).alloc().unwrap());
    assert_eq!(HEARD.take(), [90 - 8], "the CPU has claimed eight more");
    drop((most, more));
    drop(machine.claim(frames(512..1530)));
    assert_eq!(HEARD.take(), [6]);
    drop(machine.take_all());
    assert!(matches!(HEARD.take()[..], [80..100]));
    machine.set_watermark(0, |_| panic!("turned off"));
    drop(machine.take_all());
}

#[test]
fn the_out_of_memory_hook_gets_the_error_that_the_caller_does() {
    thread_local!(static ERRORS: RefCell<Vec<AllocError>> = const { RefCell::new(Vec::new()) });
    let machine = Machine::of_blocks(1);
    machine.on_out_of_memory(|error| ERRORS.with_borrow_mut(|errors| errors.push(error)));
    assert!(machine.request(0).alloc().is_err() && machine.request(512).alloc().is_ok());
    let error = machine.request(513).alloc().unwrap_err();
    assert_eq!(ERRORS.take(), [error]);
}

#[test]
fn a_cpu_that_goes_offline_is_drained_from_another() {
    let machine = Machine::of_blocks(16);
    for cpu in [1, 0x302] {
        run_on(cpu + 1, 0);
        drop(machine.alloc());
    }
    let both = machine.stats().cached.get();
    machine.drain_cpu(CpuId::new(2));
    assert_eq!(machine.stats().cached.get(), both / 2);
    machine.drain_cpu(CpuId::new(0x303));
    assert_eq!((both > 0, machine.stats().cached.get()), (true, 0));
}

#[test]
fn small_requests_cannot_break_the_huge_reserve() {
    let machine = Machine::of_blocks(4);
    assert_eq!(
        [MIB, 3 * MIB, 4 * KIB].map(|size| machine.set_huge_reserve(size, 1)),
        [Err(AllocError::BadRequest); 3]
    );
    assert_eq!(machine.set_huge_reserve(2 * MIB, 3), Ok(3));
    let mut small = machine.take_all();
    assert!(small.len() == 512 && machine.request(512).alloc().is_err());
    let page = machine.request_page(2 * MIB).alloc().unwrap();
    assert_eq!(machine.stats().huge_reserve.get(), 1024);
    drop(page);
    assert!(machine.alloc().is_err(), "the freed page went back to the reserve");
    assert_eq!(machine.set_huge_reserve(2 * MIB, 1), Ok(1));
    small.extend(machine.take_all());
    assert_eq!((small.len(), machine.set_huge_reserve(2 * MIB, 4)), (1536, Ok(1)));
    drop(small);
    machine.drain();
    machine.tick();
    assert_eq!(machine.stats().huge_reserve.get(), 2048);
    machine.assert_all_free();
}

#[test]
fn a_block_that_two_zones_share_is_no_page_for_the_reserve() {
    let halves = [0, 1].map(|it| Region::usable(PhysRange::at(2 * MIB + it * MIB, MIB)));
    let machine: Machine = Machine::exact(&halves[..1]);
    // SAFETY: nothing uses this RAM, and it lies above the direct map.
    unsafe { machine.add(&mut [halves[1]]) }.unwrap();
    assert_eq!(machine.set_huge_reserve(2 * MIB, 1), Ok(0));
    assert_eq!(machine.take_all_anywhere().len(), 512);
    machine.assert_all_free();
}

#[test]
#[cfg_attr(miri, ignore = "too large")]
fn each_of_three_page_sizes_has_a_reserve_of_its_own() {
    let machine: Machine = Machine::exact(&[Region::usable(PhysRange::at(4 * GIB, 2 * GIB))]);
    assert_eq!([GIB, 2 * MIB, 32 * MIB].map(|size| machine.set_huge_reserve(size, 1)), [Ok(1); 3]);
    assert_eq!(machine.set_huge_reserve(4 * MIB, 1), Err(AllocError::BadRequest));
    let huge: Vec<_> = iter::from_fn(|| machine.request_page(2 * MIB).alloc().ok()).collect();
    assert_eq!(
        (huge.len(), machine.count_pages(GIB), machine.count_pages(32 * MIB)),
        (512 - 16, 1, 1)
    );
    machine.validate().unwrap();
}

#[test]
#[cfg(feature = "stress")]
fn stress_fails_the_nth_request_or_a_seeded_share_or_reclaims_on_each() {
    use framewright::Stress;
    let machine = Machine::of_blocks(2);
    let failures = |stress, count| {
        machine.set_stress(stress);
        (1..=count).filter(|i| machine.request(1 + i % 2).alloc().is_err()).collect::<Vec<u64>>()
    };
    assert_eq!([1, 4].map(|nth| failures(Stress::FailNth(nth), 9)), [[1], [4]]);
    assert_eq!(machine.set_stress(Stress::FailNth(0)), Stress::Off);
    let share = |seed| failures(Stress::FailShare { per_million: 100_000, seed }, 2000);
    assert!(share(1) == share(1) && share(1) != share(2) && (150..250).contains(&share(3).len()));
    machine.add_reclaimer(evict).unwrap();
    assert!(failures(Stress::ReclaimAlways, 5).is_empty());
    assert!(machine.alloc().is_ok() && machine.request(1).no_wait().alloc().is_ok());
    assert_eq!(HEARD.take().len(), 6);
    machine.assert_all_free();
}

#[test]
fn the_peak_is_never_too_low_and_too_high_only_by_what_is_cached() {
    let machine = Machine::of_blocks(16);
    let slack = machine.stats().cache_capacity.get();
    let assert_peak =
        |peak| assert!((peak..=peak + slack).contains(&machine.peak().get()), "{}", machine.peak());
    let kept = machine.request(1000).alloc().unwrap();
    drop((0..3001).map(|_| machine.alloc().unwrap()).collect::<Vec<_>>());
    assert_peak(4001);
    assert_eq!(machine.set_huge_reserve(2 * MIB, 8), Ok(8));
    machine.reset_peak();
    assert_eq!(machine.peak().get(), 1000, "a reserve is not in use");
    drop((machine.request_page(2 * MIB).alloc().unwrap(), kept));
    assert_eq!(machine.peak().get(), 1512);
}

#[test]
fn a_request_for_what_is_at_hand_drains_nothing_and_calls_nobody() {
    let machine = with_full_page_cache(2);
    machine.add_reclaimer(evict).unwrap();
    machine.on_out_of_memory(|error| panic!("{error}"));
    let page = || machine.request_page(2 * MIB);
    assert_eq!(page().at_hand().alloc().unwrap_err(), AllocError::NotAtHand);
    PAGE_CACHE.with_borrow_mut(|pages| pages.retain(|page| page.start() < at(1024)));
    drop(machine.alloc());
    let cached = machine.stats().cached;
    assert!(page().at_hand().alloc().is_err() && cached.get() > 0);
    assert_eq!((machine.stats().cached, HEARD.take()), (cached, vec![]));
    drop(page().alloc().unwrap());
    assert!(page().at_hand().alloc().is_ok());
    PAGE_CACHE.take();
}

#[test]
fn huge_reserves_need_a_start_and_come_in_three_sizes_at_most() {
    assert_eq!(
        Machine::<Smp>::unstarted(MIB).set_huge_reserve(2 * MIB, 1),
        Err(AllocError::NotStarted)
    );
    let machine: Machine = Machine::exact(&[usable(2048..8192)]);
    assert_eq!([2, 4, 8].map(|it| machine.set_huge_reserve(it * MIB, 1)), [Ok(1); 3]);
    assert_eq!(machine.set_huge_reserve(16 * MIB, 1), Err(AllocError::BadRequest));
    assert_eq!(machine.stats().huge_reserve.get(), 512 + 1024 + 2048);
    assert_eq!(machine.set_huge_reserve(4 * MIB, 0), Ok(0));
    assert_eq!(machine.stats().huge_reserve.get(), 512 + 2048);
}

#[test]
fn a_reclaimer_that_never_blocks_runs_where_the_caller_may_not_wait() {
    let machine = with_full_page_cache(1);
    MAY_BLOCK.set(false);
    machine.add_reclaimer(|_| panic!("it may block")).unwrap();
    machine.add_nonblocking_reclaimer(evict).unwrap();
    assert!(machine.request(1).no_wait().alloc().is_err());
    assert_eq!(machine.take_all().len(), 512);
    assert!(PAGE_CACHE.take().is_empty());
    machine.assert_all_free();
}

#[test]
fn a_reclaimer_that_could_never_run_is_refused() {
    let frames = framewright::Frames::<framewright::platform::Hosted>::new();
    assert_eq!(frames.add_reclaimer(evict), Err(ReclaimerError::CouldNeverRun));
    frames.add_nonblocking_reclaimer(evict).unwrap();
}
