//! Finding and reading the proxy's own kubeconfig, as kubectl does.

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail, ensure};
use kube_client::Config;
use kube_client::client::AuthError;
use kube_client::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

use crate::reload::describe_broken;

/// Which cluster to talk to, and as whom.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct KubeconfigArgs {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, in-cluster]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context to use in place of the current one
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The apiserver's address, in place of the one in the kubeconfig
    #[arg(long, value_name = "URL")]
    server: Option<http::Uri>,
}

/// A configuration, and what is needed to read it again.
pub struct Loaded {
    pub config: Config,
    /// With the context fixed, so that `kubectl config use-context` moves no running proxy.
    pub source: KubeconfigArgs,
    /// Every file that it was read from or that it names.
    pub files: Vec<PathBuf>,
    pub proxy_url: Option<String>,
}

/// kube-client's errors quote the lines round a mistake, and a plugin's environment and output.
/// Any of them may hold a token.
pub fn without_secrets(error: anyhow::Error) -> anyhow::Error {
    for cause in error.chain() {
        if let Some(KubeconfigError::Parse(syntax)) = cause.downcast_ref() {
            return anyhow!("{}", syntax.without_snippet());
        }
        match cause.downcast_ref() {
            Some(AuthError::AuthExecRun { out, .. }) => {
                let said = String::from_utf8_lossy(&out.stderr);
                let ended = format!("the exec plugin ended with {}. {said}", out.status);
                return anyhow!("{}", ended.trim_end());
            }
            Some(AuthError::AuthExecParse(_)) => {
                return anyhow!("what the exec plugin printed is no ExecCredential");
            }
            _ => {}
        }
    }
    error
}

impl KubeconfigArgs {
    fn paths(&self) -> anyhow::Result<Vec<PathBuf>> {
        if let Some(path) = &self.kubeconfig {
            return Ok(vec![path.clone()]);
        }
        let Some(list) = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) else {
            let default = std::env::home_dir().map(|home| home.join(".kube/config"));
            return Ok(default.into_iter().filter(|path| path.exists()).collect());
        };
        let paths: Vec<_> = std::env::split_paths(&list)
            .filter(|p| p.exists())
            .collect();
        if paths.is_empty() {
            bail!("KUBECONFIG names no file that exists: {}", list.display());
        }
        Ok(paths)
    }

    pub async fn load(&self) -> anyhow::Result<Loaded> {
        let mut files = self.paths()?;
        let (mut source, mut proxy_url) = (self.clone(), None);
        let mut place = "in-cluster configuration".to_owned();
        let mut config = if files.is_empty() && self.context.is_none() {
            Config::incluster().context(
                "found no kubeconfig (--kubeconfig, KUBECONFIG, ~/.kube/config) and no \
                 in-cluster configuration",
            )?
        } else {
            let mut merged = Kubeconfig::default();
            for path in &files {
                let read = Kubeconfig::read_from(path).and_then(|next| merged.merge(next));
                let read = read.map_err(|error| without_secrets(error.into()));
                merged = read.with_context(|| format!("kubeconfig {}", describe_broken(path)))?;
            }
            let names: Vec<_> = files.iter().map(|f| f.display().to_string()).collect();
            place = format!("kubeconfig {}", names.join(", "));
            let name = (self.context.clone().or(merged.current_context.clone()))
                .filter(|name| !name.is_empty())
                .with_context(|| format!("{place} has no current-context; pass --context"))?;
            let context = merged.contexts.iter().find(|context| context.name == name);
            let context = context.with_context(|| {
                let defined: Vec<_> = merged.contexts.iter().map(|it| &it.name).collect();
                format!("{place} has no context {name:?}; it has {defined:?}")
            })?;
            let context = context.context.as_ref();
            if let Some(user) = context.and_then(|it| it.user.as_ref())
                && !user.is_empty()
                && !merged.auth_infos.iter().any(|named| named.name == *user)
            {
                bail!("{place}: context {name:?} names the user {user:?}, who is not defined");
            }
            let cluster = (merged.clusters.iter())
                .find(|named| context.is_some_and(|context| context.cluster == named.name));
            if let Some(cluster) = cluster.and_then(|named| named.cluster.as_ref()) {
                files.extend(cluster.certificate_authority.iter().map(PathBuf::from));
                proxy_url.clone_from(&cluster.proxy_url);
            }
            source.context = Some(name.clone());
            let options = KubeConfigOptions {
                context: source.context.clone(),
                ..KubeConfigOptions::default()
            };
            (Config::from_custom_kubeconfig(merged, &options).await)
                .with_context(|| format!("{place}, context {name:?}"))?
        };
        if let Some(server) = &self.server {
            ensure!(
                server.scheme().is_some(),
                "--server {server} is no URL such as https://127.0.0.1:6443"
            );
            config.cluster_url = server.clone();
        }
        let user = &config.auth_info;
        let named = [&user.client_certificate, &user.client_key, &user.token_file];
        files.extend(named.into_iter().flatten().map(PathBuf::from));
        files.extend(config.root_cert_file.take());
        // kube-client would send the file's closing newline too. A change to it reloads all this.
        if let Some(path) = config.auth_info.token_file.take() {
            let token = tokio::fs::read_to_string(&path)
                .await
                .with_context(|| format!("{place}: cannot read the token file {path}"))?;
            config.auth_info.token = Some(token.trim().into());
        }
        Ok(Loaded {
            config,
            source,
            files,
            proxy_url,
        })
    }
}
