//! An answer of the apiserver that holds for a while.

use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::timeout_at;

/// Nobody waits for a question that has been open for longer. It goes on all the same.
const MAX_WAIT: Duration = Duration::from_secs(5);
/// A question that got no answer is not repeated sooner.
const PAUSE: Duration = Duration::from_secs(1);

struct State<T> {
    /// With the time at which it was asked for.
    last: Option<(Instant, T)>,
    asking_since: Option<Instant>,
    failed_at: Option<Instant>,
}

pub struct Recent<T>(watch::Sender<State<T>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(watch::Sender::new(State {
            last: None,
            asking_since: None,
            failed_at: None,
        }))
    }
}

impl<T: Clone + Send + Sync + 'static> Recent<T> {
    /// However old it is.
    pub fn last(&self) -> Option<T> {
        Some(self.0.borrow().last.as_ref()?.1.clone())
    }

    fn within(&self, max_age: Duration) -> Option<T> {
        let state = self.0.borrow();
        let (sent, answer) = state.last.as_ref()?;
        (sent.elapsed() < max_age).then(|| answer.clone())
    }

    /// One question serves all who wait, and outlasts them. It is asked a little before the last
    /// answer runs out, so that steady callers never wait.
    pub async fn get<F>(&self, max_age: Duration, ask: impl FnOnce() -> F) -> Option<T>
    where
        F: Future<Output = Option<T>> + Send + 'static,
    {
        if let Some(answer) = self.within(max_age - max_age / 5) {
            return Some(answer);
        }
        let sent = Instant::now();
        let is_first = self.0.send_if_modified(|it| {
            let is_due =
                it.asking_since.is_none() && it.failed_at.is_none_or(|it| sent > it + PAUSE);
            it.asking_since = it.asking_since.or(is_due.then_some(sent));
            is_due
        });
        if is_first {
            let (state, question) = (self.0.clone(), ask());
            tokio::spawn(async move {
                let answer = question.await;
                state.send_modify(|it| {
                    (it.asking_since, it.failed_at) = (None, answer.is_none().then(Instant::now));
                    it.last = answer.map(|answer| (sent, answer)).or(it.last.take());
                });
            });
        }
        let asking_since = self.0.borrow().asking_since;
        if let (None, Some(since)) = (self.within(max_age), asking_since) {
            let mut states = self.0.subscribe();
            let ended = states.wait_for(|it| it.asking_since != Some(since));
            drop(Box::pin(timeout_at((since + MAX_WAIT).into(), ended)).await);
        }
        self.within(max_age)
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use futures::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test]
    async fn a_question_outlasts_whoever_asked_it_and_serves_the_next() {
        let (recent, (answer, answered)) = (Recent::default(), oneshot::channel());
        assert_eq!(
            recent.get(HOUR, || answered.map(Result::ok)).now_or_never(),
            None
        );
        answer.send("first").unwrap();
        assert_eq!(
            recent.get(HOUR, || ready(Some("second"))).await,
            Some("first")
        );
    }

    #[tokio::test]
    async fn a_failure_keeps_the_last_answer_and_does_not_renew_it() {
        let recent = Recent::default();
        recent.get(HOUR, || ready(Some("old"))).await;
        assert_eq!(recent.get(Duration::ZERO, || ready(None)).await, None);
        assert_eq!(recent.last(), Some("old"));
    }
}
