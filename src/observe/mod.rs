//! Wrappers that show where the memory of any [`GlobalAlloc`](core::alloc::GlobalAlloc) goes.
//!
//! | question | wrapper | needs |
//! |---|---|---|
//! | Who holds memory, and whose share grows? | [`Profiler`] | a [`Profile`]: a table of fixed size |
//! | How small a heap would do? | [`Recorder`] | a [`RecordBuffer`], a serial port or defmt, then `cargo lab fit` |
//!
//! Neither changes a request or adds a header, so blocks lie where they would without them. Neither
//! allocates, and each can wrap the other. A program that does not name them pays nothing.

mod blocks;
mod profile;
mod profiler;
mod record;
mod record_buffer;
mod recorder;
mod site;
mod snapshot;

pub use profile::Profile;
pub use profiler::Profiler;
pub use record::Record;
#[cfg(feature = "defmt-1")]
pub use record::log_record;
pub use record_buffer::RecordBuffer;
pub use recorder::Recorder;
pub use site::Site;
pub use snapshot::{Difference, Snapshot, Usage};
