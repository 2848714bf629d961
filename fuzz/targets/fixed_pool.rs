//! A fixed pool against a shadow of its owners, raw pointers and waiters.
#![no_main]

use std::collections::VecDeque;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll, Waker};

use framewright::MisuseKind;
use framewright::arena::{FixedPool, Pooled};
use framewright_fuzz::{Record, record_target};

record_target!(run);

fn run(mut it: Record, calls: impl Iterator<Item = Record>) {
    it.one_of(&[play::<1, 1> as fn(Vec<Record>), play::<3, 5>, play::<12, 16>, play::<40, 7>])(
        calls.collect(),
    );
}

type Waiter<'a, const SIZE: usize, const N: usize> =
    Pin<Box<dyn Future<Output = Pooled<'a, [u8; SIZE], N>> + 'a>>;

fn play<const SIZE: usize, const N: usize>(calls: Vec<Record>) {
    let (pool, mut context) =
        (FixedPool::<[u8; SIZE], N>::new(), Context::from_waker(Waker::noop()));
    let (mut owners, mut raw, mut seen) = (Vec::new(), Vec::new(), Vec::new());
    let mut waiters: VecDeque<(Waiter<'_, SIZE, N>, u8)> = VecDeque::new();
    for (mut it, fill) in calls.into_iter().zip((0..=u8::MAX).cycle()) {
        let (kind, pick, held) = (it.below(8), it.below(256), owners.len() + raw.len());
        match kind {
            0 | 1 => {
                let owner = pool.alloc([fill; SIZE]).ok();
                assert_eq!(owner.is_some(), held + waiters.len() < N);
                owners.extend(owner.map(|owner| (owner, fill)));
            }
            2 if !owners.is_empty() => drop(owners.swap_remove(pick % owners.len())),
            3 if !owners.is_empty() => {
                let (owner, fill) = owners.swap_remove(pick % owners.len());
                raw.push((Pooled::into_raw(owner), fill));
                seen.extend(raw.last().map(|it| it.0));
            }
            4 if !seen.is_empty() => {
                let shift = (it.below(256) as isize - 128) * it.one_of(&[0, 1]);
                let Some(pointer) =
                    NonNull::new(seen[pick % seen.len()].as_ptr().wrapping_byte_offset(shift))
                else {
                    continue;
                };
                // SAFETY: if a raw pointer holds that slot, it is one of `raw`, and leaves it here.
                let answer = unsafe { pool.pooled_from_raw(pointer) };
                match (answer, raw.iter().position(|it| it.0 == pointer)) {
                    (Ok(owner), Some(index)) => owners.push((owner, raw.swap_remove(index).1)),
                    (Err(misuse), None) => assert!(shift != 0 || misuse.kind == MisuseKind::Double),
                    _ => panic!("the pool and its shadow disagree on {pointer:?}"),
                }
            }
            5 => {
                let mut waiter: Waiter<'_, SIZE, N> = Box::pin(pool.alloc_async([fill; SIZE]));
                match waiter.as_mut().poll(&mut context) {
                    Poll::Ready(owner) => owners.push((owner, fill)),
                    Poll::Pending => waiters.push_back((waiter, fill)),
                }
            }
            6 if !waiters.is_empty() => drop(waiters.remove(pick % waiters.len())),
            7 if !waiters.is_empty() => {
                let index = pick % waiters.len();
                let answer = waiters[index].0.as_mut().poll(&mut context);
                assert_eq!(answer.is_ready(), held + index < N, "waiters are not served in turn");
                if let Poll::Ready(owner) = answer {
                    owners.extend(waiters.remove(index).map(|(_, fill)| (owner, fill)));
                }
            }
            _ => {}
        }
        assert_eq!(pool.used(), N.min(owners.len() + raw.len() + waiters.len()));
        assert!(owners.iter().all(|(owner, fill)| **owner == [*fill; SIZE]));
    }
}
