//! Whether no apiserver is of any use, which the proxy cannot tell from being cut off itself.

use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

use super::servers::Readiness;

/// An apiserver that answers but stays unready has started by then, whatever else is wrong with it.
const MAX_START: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Availability {
    /// When the present outage was found.
    pub down_since: Option<Instant>,
    /// When the last one ended.
    pub recovered_at: Option<Instant>,
    /// Whether an apiserver has ever answered.
    pub was_reached: bool,
    last_down: Option<Instant>,
    /// When the last check began.
    checked: Option<Instant>,
}

impl Availability {
    /// Takes in the `best` readiness among the servers, after a check that `began` then.
    fn note(&mut self, best: Readiness, began: Instant, now: Instant) {
        self.checked = self.checked.max(Some(began));
        if best == Readiness::Down {
            (self.down_since, self.last_down) = (self.down_since.or(Some(now)), Some(now));
            return;
        }
        self.was_reached = true;
        // One that is starting refuses everyone, and has no caches yet.
        let has_started =
            best == Readiness::Ready || self.last_down.is_some_and(|it| now > it + MAX_START);
        if self.down_since.take_if(|_| has_started).is_some() {
            self.recovered_at = Some(now);
        }
    }

    pub fn is_down(self) -> bool {
        self.down_since.is_some()
    }

    /// The time from `since` until `now` that came after any outage. Only that is a store's own fault.
    pub fn up_for(self, since: Instant, now: Instant) -> Duration {
        match self.is_down() {
            true => Duration::ZERO,
            false => now - self.recovered_at.map_or(since, |it| it.max(since)),
        }
    }
}

#[derive(Default)]
pub struct Outage {
    availability: watch::Sender<Availability>,
    /// Asks for a check.
    pub(super) suspicion: Notify,
}

impl Outage {
    pub fn availability(&self) -> Availability {
        *self.availability.borrow()
    }

    pub fn is_on(&self) -> bool {
        self.availability().is_down()
    }

    /// Returns once whether there is an outage is as `is_on` says.
    pub async fn until(&self, is_on: bool) {
        let mut changes = self.availability.subscribe();
        drop(changes.wait_for(|it| it.is_down() == is_on).await);
    }

    /// Whether a request that has just failed did so for an outage. It waits for one check at most.
    pub async fn confirm(&self) -> bool {
        let (asked, mut changes) = (Instant::now(), self.availability.subscribe());
        self.suspicion.notify_one();
        let is_settled = |it: &Availability| it.is_down() || it.checked >= Some(asked);
        (changes.wait_for(is_settled).await).is_ok_and(|it| it.is_down())
    }

    pub(super) fn note_reached(&self) {
        if !self.availability().was_reached {
            self.availability.send_modify(|it| it.was_reached = true);
        }
    }

    pub(super) fn note_check(&self, best: Readiness, began: Instant) {
        (self.availability).send_modify(|it| it.note(best, began, Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_lasts_until_a_server_is_ready_or_has_answered_for_a_minute() {
        use Readiness::{Down, Ready, Unready};
        let (mut availability, start) = (Availability::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for (seconds, best, up_for) in [
            (1, Unready, 1),
            (2, Down, 0),
            (600, Down, 0),
            (630, Unready, 0),
            (640, Ready, 0),
            (650, Unready, 10),
            (700, Down, 0),
            (761, Unready, 0),
            (766, Unready, 5),
        ] {
            availability.note(best, at(seconds), at(seconds));
            assert_eq!(
                availability.up_for(start, at(seconds)).as_secs(),
                up_for,
                "{seconds}"
            );
        }
    }
}
