//! Per-frame data.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::thread;

use framewright::platform::Hosted;
use framewright::{AllocError, FrameData, Frames, GIB, KIB, MIB, PhysRange, RawFrameData, TIB};

use crate::ram::Ram;

fn each_frame(range: PhysRange) -> impl Iterator<Item = u64> + Clone {
    (range.start().get()..range.end().get()).step_by(4096)
}

#[test]
fn each_frame_has_an_entry_of_its_own() {
    let ram: Ram = Ram::new(8 * MIB);
    let free = ram.free_frames();
    // Three words, so that a frame does not hold a whole number of entries.
    let data = FrameData::<[AtomicU64; 3], _>::new(&ram);
    assert!(data.get(GIB).is_none() && data.size().get() == 0 && ram.free_frames() == free);

    data.cover_ram().unwrap();
    let frames = each_frame(PhysRange::at(GIB, 8 * MIB));
    for frame in frames.clone() {
        assert!(data.get(frame).unwrap().iter().all(|word| word.swap(frame, Relaxed) == 0));
    }
    data.cover_ram().unwrap();
    for frame in frames {
        assert!(data.get(frame + 4095).unwrap().iter().all(|word| word.load(Relaxed) == frame));
    }
    assert!([0, 1 << 31, u64::MAX].into_iter().all(|address| data.get(address).is_none()));
    assert_eq!((free - ram.free_frames()) * 4096, data.size().get());
    drop(data);
    ram.assert_back_to(free);
}

#[test]
#[cfg(target_pointer_width = "64")]
fn holes_cost_nothing_and_added_ram_is_covered() {
    use framewright::{Config, map::Region};

    let mut memory = memmap2::MmapMut::map_anon(8 << 20).unwrap();
    let frames = Frames::<Hosted>::new();
    let config = Config::new(memory.as_mut_ptr()).mapped_below(8 * MIB);
    let [low, far, late] = [0, 1 << 30, 1 << 45].map(|start| PhysRange::at(start, 8 * MIB));
    // SAFETY: only the first range is mapped, and that is the allocator's alone.
    unsafe { frames.init(&mut [low, far].map(Region::usable), config) }.unwrap();
    let data = FrameData::<AtomicU64, _>::new(&frames);
    data.cover_ram().unwrap();
    // Eight leaves, one directory for the low range, and two for the far one.
    assert_eq!(data.size(), 11 * (4 * KIB));
    assert!(data.get(512 * MIB).is_none() && data.get(late.start()).is_none());

    // SAFETY: the range is above the mapped ceiling, so it is never touched.
    unsafe { frames.add(&mut [Region::usable(late)]) }.unwrap();
    assert!(each_frame(late).all(|frame| data.get(frame).is_some()));
    assert_eq!(data.size(), 18 * (4 * KIB));
}

#[test]
fn ram_that_is_reclaimed_later_has_entries_when_no_frame_is_left() {
    use framewright::Config;
    use framewright::map::{Region, RegionKind};

    let mut memory = memmap2::MmapMut::map_anon(16 << 20).unwrap();
    let (frames, late) = (Frames::<Hosted>::new(), PhysRange::at(8 * MIB, 8 * MIB));
    let kind = RegionKind::BootloaderReclaimable;
    let map = &mut [Region::usable(PhysRange::at(0, 4 * MIB)), Region::new(late, kind)];
    // SAFETY: the mapping is the allocator's alone.
    unsafe { frames.init(map, Config::new(memory.as_mut_ptr())) }.unwrap();
    let data = FrameData::<AtomicU64, _>::new(&frames);
    data.cover_ram().unwrap();
    // SAFETY: nothing uses it.
    assert_eq!(unsafe { frames.reclaim(kind) }.get(), 2048);
    let all: Vec<_> = std::iter::from_fn(|| frames.alloc().ok()).collect();
    assert!(all.iter().all(|frame| data.get(frame.start()).is_some()));
}

#[test]
fn the_smallest_frames_reach_the_highest_address() {
    let ram = Ram::<Hosted<framewright::platform::BootCpu, 64>>::new(MIB);
    let free = ram.free_frames();
    let data = FrameData::<[AtomicU64; 8], _>::new(&ram);
    data.get_or_insert(u64::MAX).unwrap()[7].store(5, Relaxed);
    assert_eq!(data.get(u64::MAX - 63).unwrap()[7].load(Relaxed), 5);
    assert!(data.get(u64::MAX - 64).is_none());
    drop(data);
    ram.assert_back_to(free);
}

#[test]
fn cpus_that_race_to_make_an_entry_get_the_same_one_and_each_is_dropped() {
    static LIVE: AtomicUsize = AtomicUsize::new(0);
    struct Counted([AtomicU64; 32]);
    impl Default for Counted {
        fn default() -> Self {
            LIVE.fetch_add(1, Relaxed);
            thread::yield_now();
            Self(Default::default())
        }
    }
    impl Drop for Counted {
        fn drop(&mut self) {
            LIVE.fetch_sub(1, Relaxed);
        }
    }

    let ram: Ram = Ram::new(4 * MIB);
    let free = ram.free_frames();
    let data = FrameData::<Counted, _>::new(&ram);
    let frames = each_frame(PhysRange::at(TIB, 512 * KIB));
    let count = |frame| _ = data.get_or_insert(frame).unwrap().0[0].fetch_add(1, Relaxed);
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| frames.clone().for_each(count))));
    assert!(frames.clone().all(|frame| data.get(frame).unwrap().0[0].load(Relaxed) == 4));
    assert_eq!(LIVE.load(Relaxed), 128);
    drop(data);
    assert_eq!(LIVE.load(Relaxed), 0);
    ram.assert_back_to(free);
}

#[test]
fn a_lack_of_frames_is_an_error() {
    let unstarted = Frames::<Hosted>::new();
    assert_eq!(FrameData::<u8, _>::new(&unstarted).cover_ram(), Err(AllocError::NotStarted));

    let ram: Ram = Ram::new(MIB);
    let free = ram.free_frames();
    let data = FrameData::<[[u64; 16]; 32], _>::new(&ram);
    assert!(matches!(data.cover_ram(), Err(AllocError::OutOfMemory { .. })));
    drop(data);
    ram.assert_back_to(free);
}

#[test]
fn it_shows_its_size() {
    let ram: Ram = Ram::new(MIB);
    let data = FrameData::<AtomicU64, _>::new(&ram);
    data.cover_ram().unwrap();
    assert_eq!(format!("{data:?}"), format!("FrameData {{ size: {:?}, .. }}", data.size()));
}

#[test]
fn entries_may_get_their_size_at_run_time() {
    let ram: Ram = Ram::new(8 * MIB);
    let (free, frames) = (ram.free_frames(), each_frame(PhysRange::at(GIB, 8 * MIB)));
    for (size, align) in [(1, 8), (20, 8), (96, 32), (3000, 8), (4096, 4096)] {
        let data = RawFrameData::new(&ram);
        assert!(data.get(GIB).is_none());
        assert_eq!([0, 4097].map(|it| data.cover_ram(it)), [Err(AllocError::BadRequest); 2]);
        // A frame for each frame is more than there is. Those that were covered stay.
        let covered = if data.cover_ram(size).is_ok() { 2048 } else { 1024 };
        assert_eq!(covered == 2048, size < 2048);
        assert_eq!(data.cover_ram(size + 8), Err(AllocError::BadRequest));
        for (was, now) in [(0, 1), (1, 2)] {
            for frame in frames.clone().take(covered) {
                let (entry, tag) = (data.get(frame + 4095).unwrap(), (frame >> 12) as u8);
                assert!(entry.addr().get().is_multiple_of(align));
                // SAFETY: the entry has that size, and nothing else uses it.
                let bytes = unsafe { NonNull::slice_from_raw_parts(entry, size).as_mut() };
                assert!(bytes.iter().all(|&byte| byte == tag.wrapping_mul(was)));
                bytes.fill(tag.wrapping_mul(now));
            }
        }
        drop(data);
        ram.assert_back_to(free);
    }
}
