//! A queue between a recorder and whoever prints its records.
#![forbid(unsafe_code)]

use core::fmt;

use super::record::{Call, Record};
use crate::platform::{Native, Platform};
use crate::sync::Lock;

/// Keeps up to `N` of a [`Recorder`](super::Recorder)'s records until a task has time to print them. Nothing is formatted in
/// the heap's call, so it suits interrupt handlers and small stacks. A record takes 28 bytes on a board, in `.bss`.
///
/// Every method takes constant time, and an interrupt handler may call it.
///
/// ```
/// use framewright::arena::{Buffer, CCalls, Heap};
/// use framewright::observe::{RecordBuffer, Recorder};
/// use framewright::platform::SingleCore;
///
/// static RECORDS: RecordBuffer<64, SingleCore> = RecordBuffer::new();
/// static HEAP: Recorder<Heap, SingleCore> = Recorder::new(Heap::new(), |record| RECORDS.push(record));
/// # static RAM: Buffer<4096> = Buffer::new();
/// # HEAP.inner().init(&RAM).unwrap();
///
/// let _block = HEAP.c_malloc(100);
/// while let Some(record) = RECORDS.pop() {
///     println!("{record}");
/// }
/// assert_eq!(RECORDS.lost(), 0);
/// ```
pub struct RecordBuffer<const N: usize, P: Platform = Native>(Lock<Ring<N>, P>);

struct Ring<const N: usize> {
    records: [Record; N],
    oldest: usize,
    len: usize,
    lost: u32,
}

impl<const N: usize> Ring<N> {
    /// Subtracts rather than divides, since a Cortex-M0 has no division.
    fn after_oldest(&self, steps: usize) -> usize {
        (self.oldest + steps).checked_sub(N).unwrap_or(self.oldest + steps)
    }
}

impl<const N: usize, P: Platform> RecordBuffer<N, P> {
    /// An empty buffer.
    #[must_use]
    pub const fn new() -> Self {
        let blank =
            Record { sequence: 0, cpu: 0, call: Call::Alloc { address: 0, size: 0, align: 0 } };
        Self(Lock::new(Ring { records: [blank; N], oldest: 0, len: 0, lost: 0 }))
    }

    /// Adds a record. If the buffer is full it is lost, and `cargo lab` says so when it reads the others.
    pub fn push(&self, record: Record) {
        self.0.with(|ring| {
            if ring.len < N {
                ring.records[ring.after_oldest(ring.len)] = record;
                ring.len += 1;
            } else {
                ring.lost = ring.lost.saturating_add(1);
            }
        });
    }

    /// Takes the oldest record.
    pub fn pop(&self) -> Option<Record> {
        self.0.with(|ring| {
            let record = *ring.records.get(ring.oldest).filter(|_| ring.len > 0)?;
            (ring.oldest, ring.len) = (ring.after_oldest(1), ring.len - 1);
            Some(record)
        })
    }

    /// How many records have found the buffer full.
    #[must_use]
    pub fn lost(&self) -> u32 {
        self.0.with(|ring| ring.lost)
    }
}

impl<const N: usize, P: Platform> Default for RecordBuffer<N, P> {
    fn default() -> Self {
        Self::new()
    }
}

impl<const N: usize, P: Platform> fmt::Debug for RecordBuffer<N, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordBuffer").field("lost", &self.lost()).finish_non_exhaustive()
    }
}
