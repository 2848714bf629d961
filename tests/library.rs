//! The library through its public interface. The areas make one program, so that the generic code that
//! they share is compiled once. `alone/` has a program for each area, which is built only on request.
//!
//! Most tests hold sizes and addresses to the byte, which red zones change. So with the `debug` feature this has that
//! feature's own tests, and the shadow models.
#![cfg_attr(core_allocator_gated, feature(allocator_api))]
#![cfg_attr(
    feature = "debug",
    allow(dead_code, reason = "the models share code with the other tests")
)]

mod allocator_versions;
#[cfg(not(feature = "debug"))]
mod arena;
#[cfg(feature = "debug")]
mod debug;
mod frame_data;
#[cfg(not(feature = "debug"))]
mod frames;
#[cfg(not(feature = "debug"))]
mod heap;
mod layers;
#[cfg(not(feature = "debug"))]
mod observe;
#[cfg(not(feature = "debug"))]
mod paging;
#[cfg(not(feature = "debug"))]
mod process;
mod support;
mod sweep;
#[cfg(not(feature = "debug"))]
mod vm;

use support::*;

#[cfg(feature = "debug")]
mod arena {
    mod model;
    mod ram;
    mod shadow;
    #[cfg(not(miri))]
    mod stored;
    mod subject;
    #[cfg(not(miri))]
    mod upgrade;
}

#[cfg(feature = "debug")]
mod frames {
    mod machine;
    mod model;
    mod shadow;
}

#[cfg(feature = "debug")]
mod heap {
    pub mod machine;
    mod model;
    mod shadow;
}

#[cfg(all(feature = "debug", target_pointer_width = "64", not(miri)))]
mod process {
    mod machine;
    mod model;
    mod shadow;
}

#[cfg(all(feature = "debug", target_os = "linux", target_arch = "x86_64", not(miri)))]
mod vm {
    pub mod machine;
    mod model;
    mod shadow;
}
