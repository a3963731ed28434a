//! What a pod's own sockets say about its traffic now, and said before.

mod diag;
mod history;
pub mod namespaces;
mod probes;
mod resets;
mod socket;
mod tally;
mod tracker;
mod watch;

pub use self::diag::{Diag, Families};
pub use self::socket::{Info, Socket};
pub use self::tracker::Tracker;
pub use self::watch::{READ_GAP, Watch, Watcher};
