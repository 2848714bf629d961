//! What a scenario is. Its name is that of its function.

use machine::Boot;

pub struct Scenario {
    pub name: &'static str,
    pub body: Body,
}

pub enum Body {
    /// Runs once the allocator has started, and must leave it as it found it.
    Started(fn()),
    /// As `Started`, once the kernel's address space has started too.
    WithSpace(fn()),
    /// Runs straight from the loader, and starts the allocator in a way of its own.
    Early(fn(Boot)),
}

macro_rules! scenarios {
    ($($(#[$only:meta])* $name:ident),* $(,)?) => {
        &[$($(#[$only])* $crate::scenario::Scenario {
            name: stringify!($name),
            body: $crate::scenario::Body::Started($name),
        }),*]
    };
}

macro_rules! with_space {
    ($($name:ident),* $(,)?) => {
        &[$($crate::scenario::Scenario {
            name: stringify!($name),
            body: $crate::scenario::Body::WithSpace($name),
        }),*]
    };
}

macro_rules! early {
    ($($(#[$only:meta])* $name:ident),* $(,)?) => {
        &[$($(#[$only])* $crate::scenario::Scenario {
            name: stringify!($name),
            body: $crate::scenario::Body::Early($name),
        }),*]
    };
}

pub(crate) use {early, scenarios, with_space};
