//! One behaviour of the pool at a time.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use framewright::platform::{BootCpu, Hosted, Platform};
use framewright::sweep::{Handle, Pool};
use framewright::{Bytes, KIB, MIB};

use super::{Board, Mortal};
use crate::ram::Ram;

fn fill<T, P: Platform>(pool: &mut Pool<'_, T, P>, make: impl Fn(usize) -> T) -> Vec<Handle<T>> {
    (0..).map_while(|n| pool.alloc(make(n)).ok()).collect()
}

#[test]
fn a_sweep_finalizes_exactly_the_unmarked_and_clears_the_marks() {
    let (ram, graves) = (Ram::<Board>::new(16 * KIB), &RefCell::default());
    let start = ram.free_frames();
    let mut pool = Pool::new(&ram);
    let all: Vec<_> = (0..100).map(|id| pool.alloc(Mortal { id, graves }).unwrap()).collect();
    for &handle in all.iter().step_by(3) {
        assert!(!pool.is_marked(handle) && pool.mark(handle));
        assert!(pool.is_marked(handle) && !pool.mark(handle));
    }
    pool.sweep();
    graves.borrow_mut().sort();
    assert_eq!(graves.take(), (0..100).filter(|id| id % 3 != 0).collect::<Vec<_>>());
    for (id, &handle) in all.iter().enumerate() {
        assert_eq!(pool.get(handle).map(|object| object.id), (id % 3 == 0).then_some(id));
    }
    assert!(!pool.mark(all[1]) && pool.get_mut(all[1]).is_none());
    pool.sweep();
    assert_eq!((graves.take().len(), pool.stats()), (34, Default::default()));
    ram.assert_back_to(start);
}

#[test]
fn a_word_is_found_only_if_it_points_into_a_live_object_of_this_pool() {
    let ram = Ram::<Board>::new(8 * KIB);
    let (mut pool, mut other) = (Pool::new(&ram), Pool::new(&ram));
    let mut live = Vec::new();
    for n in 0..120 {
        let (mine, foreign) = (pool.alloc([n; 3]).unwrap(), other.alloc([n; 3]).unwrap());
        assert_eq!((pool.mark(foreign), pool.get(foreign)), (false, None::<&[u32; 3]>));
        if n % 2 == 0 && n > 40 && pool.mark(mine) {
            live.push(mine);
        }
    }
    pool.sweep();
    let near = live[0].addr() - 8192..live[0].addr() + 8192;
    for word in near.chain([0, 1, 255, usize::MAX, usize::MAX / 2]) {
        let owner = live.iter().find(|handle| (handle.addr()..handle.addr() + 12).contains(&word));
        assert_eq!(pool.find(word), owner.copied());
    }
}

#[test]
fn a_lazy_sweep_hides_the_dead_at_once_and_spares_objects_born_during_it() {
    let (ram, graves) = (Ram::<Board>::new(32 * KIB), &RefCell::default());
    let mut pool = Pool::new(&ram);
    let old: Vec<_> = (0..300).map(|id| pool.alloc(Mortal { id, graves }).unwrap()).collect();
    old.iter().step_by(2).for_each(|&handle| assert!(pool.mark(handle)));
    let slabs = pool.stats().slabs;
    pool.start_sweep();
    assert!(graves.borrow().is_empty());
    assert!(pool.get(old[1]).is_none() && pool.find(old[1].addr()).is_none());
    assert_eq!((pool.iter().count(), pool.stats().unswept), (150, slabs));

    assert!(!pool.sweep_some(1));
    assert_eq!(pool.stats().unswept, slabs - 1);
    let young: Vec<_> = (300..400).map(|id| pool.alloc(Mortal { id, graves }).unwrap()).collect();
    assert!(pool.stats().unswept > 0 && pool.stats().slabs == slabs, "garbage is reused");
    assert!(pool.sweep_some(usize::MAX));
    assert!(young.iter().zip(300..).all(|(&handle, id)| pool.get(handle).unwrap().id == id));
    assert_eq!((graves.borrow().len(), pool.stats().objects), (150, 250));
}

#[test]
fn marking_during_a_lazy_sweep_starts_from_clean_marks() {
    let ram = Ram::<Board>::new(16 * KIB);
    let mut pool = Pool::new(&ram);
    let all: Vec<_> = (0..200u64).map(|n| pool.alloc(n).unwrap()).collect();
    all.iter().for_each(|&handle| assert!(pool.mark(handle)));
    pool.start_sweep();
    assert!(!pool.is_marked(all[7]) && pool.mark(all[7]));
    pool.sweep();
    assert_eq!(pool.iter().collect::<Vec<_>>(), [(all[7], &7)]);
}

#[test]
fn a_full_pool_gives_the_value_back_but_first_uses_the_last_garbage() {
    let ram = Ram::<Board>::new(16 * KIB);
    let mut pool = Pool::new(&ram);
    let all = fill(&mut pool, |n| n as u64);
    let refusal = pool.alloc(77).unwrap_err();
    assert_eq!(refusal.into_inner(), 77);
    assert!(refusal.to_string().starts_with("out of memory"));
    // The oldest slab is the last that a sweep comes to.
    all[1..].iter().for_each(|&handle| assert!(pool.mark(handle)));
    pool.start_sweep();
    assert_eq!(pool.alloc(77).unwrap(), all[0]);
    assert!(pool.alloc(78).is_err());
}

#[test]
fn an_allocation_sweeps_only_a_few_slabs_while_there_are_frames() {
    let ram = Ram::<Board>::new(32 * KIB);
    let mut pool = Pool::new(&ram);
    while pool.stats().slabs < 20 || pool.stats().objects < pool.stats().slots {
        let handle = pool.alloc(0u64).unwrap();
        pool.mark(handle);
    }
    pool.start_sweep();
    pool.alloc(1).unwrap();
    assert_eq!((pool.stats().unswept, pool.stats().slabs), (16, 21));
}

#[test]
fn the_threshold_asks_for_a_collection_until_a_sweep_starts() {
    let ram = Ram::<Board>::new(16 * KIB);
    let mut pool = Pool::new(&ram);
    assert!(!pool.wants_collection());
    pool.set_threshold(KIB);
    for _ in 0..2 {
        for _ in 0..64 {
            assert!(!pool.wants_collection());
            pool.alloc([0u8; 16]).unwrap();
        }
        assert!(pool.wants_collection());
        assert!(pool.stats().to_string().contains("1 KiB allocated"));
        pool.start_sweep();
    }
}

fn fills_memory_and_returns_it<T, P: Platform>(size: Bytes, make: impl Fn(usize) -> T) {
    let ram = Ram::<P>::new(size);
    let (start, frame) = (ram.free_frames(), P::FRAME_SIZE as u64);
    let mut pool = Pool::new(&ram);
    let all = fill(&mut pool, make);
    let stats = pool.stats();
    assert_eq!(all.iter().collect::<HashSet<_>>().len(), stats.slots);
    assert!(all.iter().all(|handle| handle.addr().is_multiple_of(align_of::<T>())));
    assert!(all.iter().all(|&handle| pool.find(handle.addr()) == Some(handle)));
    assert_eq!(stats.held.get(), (start - ram.free_frames()) * frame);
    assert!(stats.allocated.get() * 3 >= stats.held.get() * 2, "{stats}");
    pool.mark(all[0]);
    pool.sweep();
    assert_eq!((pool.stats().slabs, pool.iter().count()), (1, 1));
    assert_eq!(pool.stats().held.get(), (start - ram.free_frames()) * frame);
    pool.mark(all[0]);
    drop(pool);
    ram.assert_back_to(start);
}

#[test]
#[cfg_attr(miri, ignore = "fills megabytes")]
fn objects_of_any_size_and_alignment_fill_frames_of_any_size() {
    #[repr(align(512))]
    struct Aligned(#[expect(dead_code)] u8);

    fills_memory_and_returns_it::<_, Board>(16 * KIB, |_| ());
    fills_memory_and_returns_it::<_, Board>(16 * KIB, |n| [n as u8; 3]);
    fills_memory_and_returns_it::<_, Board>(256 * KIB, |n| [n; 2]);
    fills_memory_and_returns_it::<_, Board>(64 * KIB, |_| Aligned(1));
    fills_memory_and_returns_it::<_, Hosted>(8 * MIB, |n| [n; 6]);
    fills_memory_and_returns_it::<_, Hosted>(MIB, |_| [1u8; 5000]);
    fills_memory_and_returns_it::<_, Hosted<BootCpu, 65536>>(512 * KIB, |n| n as u8);
}

#[test]
fn a_finalizer_that_panics_runs_once_and_the_sweep_can_go_on() {
    struct Bomb<'a>(bool, &'a Cell<usize>);

    impl Drop for Bomb<'_> {
        fn drop(&mut self) {
            self.1.set(self.1.get() + 1);
            assert!(!self.0);
        }
    }

    let (ram, drops) = (Ram::<Board>::new(16 * KIB), Cell::new(0));
    let start = ram.free_frames();
    let mut pool = Pool::new(&ram);
    let all: Vec<_> = (0..50).map(|n| pool.alloc(Bomb(n == 20, &drops)).unwrap()).collect();
    pool.mark(all[19]);
    pool.mark(all[21]);
    assert!(catch_unwind(AssertUnwindSafe(|| pool.sweep())).is_err());
    assert!(pool.get(all[20]).is_none() && pool.iter().count() == 2);
    assert!(pool.sweep_some(usize::MAX));
    assert_eq!((drops.get(), pool.stats().objects), (48, 2));
    drop(pool);
    assert_eq!(drops.get(), 50);
    ram.assert_back_to(start);
}
