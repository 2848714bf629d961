//! Empty: Cargo wants a target, and only the dependencies are built.
