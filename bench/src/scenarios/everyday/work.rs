//! Gives a day its credentials, and sets all its clients to work.

use anyhow::Result;
use kubeveil_local::Credential;
use tokio::try_join;

use super::{
    agents, cleanup, controllers,
    day::{Clock, Day, Plan},
    fixtures::Fixtures,
    helm, kubectl, pollers,
};
use crate::{
    changes::Changes,
    dataset::new_mark,
    session::{Session, Target},
};

impl<'a> Day<'a> {
    /// Its tokens are new, so that no server remembers them.
    pub async fn prepare(
        session: &'a Session,
        fixtures: &'a Fixtures<'a>,
        target: &'a Target,
        plan: Plan,
    ) -> Result<Self> {
        let programs = 1 + pollers::COUNT;
        let (loader, agents) = (session.loader(), agents::count(fixtures.sizes));
        let tokens = loader.tokens(0..programs).await?;
        let agent_tokens = loader.tokens_of(programs, agents).await?;
        let mut kubeconfigs = tokens
            .into_iter()
            .map(|token| fixtures.kubeconfig(target, &Credential::Token(token)))
            .collect::<Result<Vec<_>>>()?;
        Ok(Self {
            session,
            fixtures,
            target,
            plan,
            changes: Changes::new(fixtures.sizes.pods, plan.seconds),
            mark: new_mark(),
            developer: kubeconfigs.remove(0),
            poller_kubeconfigs: kubeconfigs,
            agent_tokens,
        })
    }

    /// A day that fails removes its objects, which would fail the checks of later days.
    pub async fn work(&self) -> Result<()> {
        let outcome = self.run_clients().await;
        if outcome.is_err()
            && let Err(error) = cleanup::remove_objects(self).await
        {
            let progress = &self.session.progress;
            progress.say(format_args!("cleaning up after a failed day: {error:#}"));
        }
        outcome
    }

    async fn run_clients(&self) -> Result<()> {
        let length = self.plan.length();
        let clock = Clock::start(length);
        // Helm comes second, so that the controllers see each of its steps on every server.
        let controllers_and_helm = async {
            let controllers = controllers::restart(self).await?;
            helm::work(self, clock).await?;
            Ok(controllers)
        };
        let (controllers, ..) = try_join!(
            controllers_and_helm,
            kubectl::work(self, clock),
            pollers::work(self),
            agents::work(self, clock),
            self.changes.make(&self.session.admin, length),
        )?;
        controllers.iter().try_for_each(controllers::must_run)
    }
}
