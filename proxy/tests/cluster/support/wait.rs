//! Waiting on conditions.

use std::fmt::{Debug, Display};
use std::time::{Duration, Instant};

/// How long any wait lasts before its test fails. It allows for a busy machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Repeats `attempt` until it succeeds, and reports its last error if it never does.
pub async fn eventually<T, E: Debug>(
    what: impl Display,
    mut attempt: impl AsyncFnMut() -> Result<T, E>,
) -> T {
    let started = Instant::now();
    loop {
        match in_time(&what, attempt()).await {
            Ok(value) => return value,
            Err(error) if started.elapsed() > WAIT_TIMEOUT => {
                panic!("gave up waiting for {what}: {error:?}")
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(20) + started.elapsed() / 20).await,
        }
    }
}

/// Awaits `future`, and fails the test rather than hang.
pub async fn in_time<T>(what: impl Display, future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(WAIT_TIMEOUT, future).await;
    result.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// `assert_eq!` as a result, for use in [`eventually`].
pub fn same<A: PartialEq<E> + Debug, E: Debug>(actual: A, expected: E) -> anyhow::Result<()> {
    anyhow::ensure!(actual == expected, "got {actual:?}, expected {expected:?}");
    Ok(())
}
