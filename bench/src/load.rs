//! Sends one kind of read again and again, and checks every reply.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use kubeveil_cache::wire::Encoding;

use crate::{
    check::Expectation,
    client::{Connection, next_chunk},
};

pub struct Load {
    /// Requested in rotation.
    paths: Vec<String>,
    encoding: Encoding,
    expect: Expectation,
    sent: Cell<usize>,
    hits: Cell<usize>,
}

impl Load {
    pub fn new(paths: Vec<String>, encoding: Encoding, expect: Expectation) -> Self {
        Self {
            paths,
            encoding,
            expect,
            sent: Cell::new(0),
            hits: Cell::new(0),
        }
    }

    pub fn hit_share(&self) -> f64 {
        self.hits.get() as f64 / self.sent.get() as f64
    }

    pub async fn once(&self, connection: &mut Connection) -> Result<()> {
        let turn = self.sent.replace(self.sent.get() + 1);
        let path = &self.paths[turn % self.paths.len()];
        let (head, mut body) = connection.get(path, self.encoding).await?.into_parts();
        let mut size = 0;
        while let Some(chunk) = next_chunk(&mut body).await? {
            size += chunk.len();
        }
        let hit = self
            .expect
            .check(head.status, &head.headers, size)
            .with_context(|| path.clone())?;
        self.hits.set(self.hits.get() + usize::from(hit));
        Ok(())
    }

    /// Keeps one request in flight on each connection. Returns the count and the time taken.
    pub async fn saturate(
        &self,
        connections: &mut [Connection],
        time: Duration,
    ) -> Result<(usize, Duration)> {
        let start = Instant::now();
        let counts = try_join_all(connections.iter_mut().map(|connection| async move {
            let mut count = 0;
            while count == 0 || start.elapsed() < time {
                self.once(connection).await?;
                count += 1;
            }
            anyhow::Ok(count)
        }));
        Ok((counts.await?.iter().sum(), start.elapsed()))
    }

    /// Keeps one request in flight on each connection. Returns how long each request took.
    pub async fn time_each(
        &self,
        connections: &mut [Connection],
        time: Duration,
    ) -> Result<Vec<Duration>> {
        let start = Instant::now();
        let lanes = connections.iter_mut().map(|connection| async move {
            let mut latencies = Vec::new();
            while latencies.is_empty() || start.elapsed() < time {
                let sent = Instant::now();
                self.once(connection).await?;
                latencies.push(sent.elapsed());
            }
            anyhow::Ok(latencies)
        });
        Ok(try_join_all(lanes).await?.concat())
    }

    /// Sends at a fixed rate. A request that finds its connection busy is timed from when it was
    /// due, so a stall counts against every request that it holds up.
    pub async fn pace(
        &self,
        connections: &mut [Connection],
        per_second: f64,
        time: Duration,
    ) -> Result<Vec<Duration>> {
        let lanes = connections.len();
        let total = ((per_second * time.as_secs_f64()) as usize).max(lanes);
        let start = Instant::now();
        let lanes = connections
            .iter_mut()
            .enumerate()
            .map(|(lane, connection)| async move {
                let mut latencies = Vec::new();
                for turn in (lane..total).step_by(lanes) {
                    let mut from = start + Duration::from_secs_f64(turn as f64 / per_second);
                    if from > Instant::now() {
                        tokio::time::sleep_until(from.into()).await;
                        // The timer is up to a millisecond late, which is no fault of the server.
                        from = Instant::now();
                    }
                    self.once(connection).await?;
                    latencies.push(from.elapsed());
                }
                anyhow::Ok(latencies)
            });
        Ok(try_join_all(lanes).await?.concat())
    }
}
