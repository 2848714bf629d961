//! Framewright's frames, with default settings and through the calls that a kernel makes.

use std::sync::Arc;

use framewright::platform::Platform;
use framewright::{Bytes, Config, PhysRange, map::Region};

use super::{FRAME_SIZE, FRAMES, Frame, Frames, Shape};
use crate::bench::timing::Stop;
use crate::cpu::{Shared, Single};
use crate::ram::Ram;

pub struct Ours<P: Platform> {
    frames: framewright::Frames<P>,
    _memory: [Ram; 2],
}

impl<P: Platform> Ours<P> {
    /// The metadata lies outside the range, as the peers' does, so all have as many frames.
    fn start(total: u32, cpus: usize) -> Result<Self, Stop> {
        let size = Bytes::new(u64::from(total) * FRAME_SIZE);
        let ram = Ram::sparse(size, 4096).map_err(Stop::broken)?;
        let regions = &mut [Region::usable(PhysRange::at(0, size))];
        let config = Config::new(ram.start().as_ptr()).cpus(cpus);
        let needed = framewright::Frames::<P>::metadata_needed(regions, &config);
        let metadata = Ram::touched(needed).map_err(Stop::broken)?;
        let config = config.metadata(metadata.range().as_ptr());
        let this = Self { frames: framewright::Frames::new(), _memory: [ram, metadata] };
        // SAFETY: both ranges are this allocator's alone, and are dropped after it.
        unsafe { this.frames.init(regions, config) }.map_err(Stop::broken)?;
        Ok(this)
    }

    #[inline(always)]
    fn take(&self) -> Option<Frame> {
        self.frames.alloc().ok().map(|run| Frame::at(run.into_raw()))
    }

    #[inline(always)]
    fn take_run(&self, shape: Shape) -> Option<Frame> {
        let request = self.frames.request(u64::from(shape.frames)).lifetime(shape.lifetime);
        request.align(u64::from(shape.align) * FRAME_SIZE).alloc_raw().ok().map(Frame::at)
    }

    /// # Safety
    ///
    /// The run is live, and nothing uses it any more.
    #[inline(always)]
    unsafe fn give(&self, start: Frame, frames: u16) {
        // SAFETY: the caller holds the frames, and gives them up. A refusal is counted, and `check` looks at the count.
        let _ = unsafe { self.frames.free(start.address(), u64::from(frames)) };
    }
}

/// Fails if an invariant does not hold, or if a free was refused.
pub fn check<P: Platform>(frames: &framewright::Frames<P>) -> Result<(), Stop> {
    frames.validate().map_err(Stop::broken)?;
    no_misuse(frames)
}

pub fn no_misuse<P: Platform>(frames: &framewright::Frames<P>) -> Result<(), Stop> {
    if frames.stats().misuses > 0 { Err(Stop::broken("a free was refused")) } else { Ok(()) }
}

macro_rules! forms {
    ($($form:ty),*) => {$(
        impl Frames for $form {
            fn alloc(&mut self) -> Option<Frame> {
                self.take()
            }

            unsafe fn free(&mut self, frame: Frame) {
                // SAFETY: the caller holds the frames, and gives them up.
                unsafe { self.give(frame, 1) }
            }

            fn alloc_run(&mut self, shape: Shape) -> Option<Frame> {
                self.take_run(shape)
            }

            unsafe fn free_run(&mut self, start: Frame, shape: Shape) {
                // SAFETY: the caller holds the frames, and gives them up.
                unsafe { self.give(start, shape.frames) }
            }

            fn check(&mut self) -> Result<(), Stop> {
                check(&self.frames)
            }
        }
    )*};
}
forms!(Ours<Single>, Arc<Ours<Shared>>);

/// The single-owner form on `total` frames.
pub fn sized(total: u32) -> Result<Box<dyn Frames>, Stop> {
    Ok(Box::new(Ours::<Single>::start(total, 1)?))
}

pub fn single(_: usize) -> Result<Vec<Box<dyn Frames>>, Stop> {
    Ok(vec![sized(FRAMES)?])
}

pub fn shared(threads: usize) -> Result<Vec<Box<dyn Frames>>, Stop> {
    let ours = Arc::new(Ours::<Shared>::start(FRAMES, threads)?);
    Ok((0..threads).map(|_| Box::new(Arc::clone(&ours)) as _).collect())
}
