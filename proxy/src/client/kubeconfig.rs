//! Finding and reading the proxy's own kubeconfig, as kubectl does.

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail, ensure};
use kube_client::Config;
use kube_client::client::AuthError;
use kube_client::config::{Cluster, KubeConfigOptions, Kubeconfig, KubeconfigError};

use crate::base::files::describe_broken;

/// Which cluster to talk to, and as whom.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct KubeconfigArgs {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, in-cluster]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context to use in place of the current one
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The apiserver's address, in place of the one in the kubeconfig. With several, separated by
    /// commas, requests are spread over those that answer
    #[arg(long, value_name = "URL", value_delimiter = ',', action = clap::ArgAction::Set)]
    server: Vec<http::Uri>,
}

/// A configuration, and what is needed to read it again.
pub struct Loaded {
    pub config: Config,
    /// What to call it in an error.
    pub origin: String,
    /// With the context fixed, so that `kubectl config use-context` moves no running proxy.
    pub source: KubeconfigArgs,
    /// Every file that it was read from or that it names.
    pub files: Vec<PathBuf>,
    pub proxy_url: Option<String>,
}

impl Loaded {
    /// The URLs of the apiservers. There is at least one.
    pub fn servers(&self) -> &[http::Uri] {
        match &self.source.server[..] {
            [] => std::slice::from_ref(&self.config.cluster_url),
            given => given,
        }
    }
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
        let paths = self.paths()?;
        let mut loaded = match paths.is_empty() {
            true => self.in_cluster()?,
            false => self.merged(paths).await?,
        };
        let (config, files) = (&mut loaded.config, &mut loaded.files);
        for server in self.server.iter().rev() {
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
            let token = (tokio::fs::read_to_string(&path).await)
                .with_context(|| format!("{}: cannot read the token file {path}", loaded.origin))?;
            config.auth_info.token = Some(token.trim().into());
        }
        Ok(loaded)
    }

    fn in_cluster(&self) -> anyhow::Result<Loaded> {
        const NONE: &str = "found no kubeconfig (--kubeconfig, KUBECONFIG, ~/.kube/config)";
        ensure!(self.context.is_none(), "{NONE} to take --context from");
        let config = Config::incluster()
            .with_context(|| format!("{NONE} and no in-cluster configuration"))?;
        Ok(Loaded {
            config,
            origin: "in-cluster configuration".to_owned(),
            source: self.clone(),
            files: Vec::new(),
            proxy_url: None,
        })
    }

    async fn merged(&self, mut files: Vec<PathBuf>) -> anyhow::Result<Loaded> {
        let mut merged = Kubeconfig::default();
        for path in &files {
            let read = Kubeconfig::read_from(path).and_then(|next| merged.merge(next));
            let read = read.map_err(|error| without_secrets(error.into()));
            merged = read.with_context(|| format!("kubeconfig {}", describe_broken(path)))?;
        }
        let names: Vec<_> = files.iter().map(|f| f.display().to_string()).collect();
        let origin = format!("kubeconfig {}", names.join(", "));
        let name = (self.context.clone().or(merged.current_context.clone()))
            .filter(|name| !name.is_empty())
            .with_context(|| format!("{origin} has no current-context; pass --context"))?;
        let cluster = cluster_of(&merged, &name).context(origin.clone())?;
        files.extend(cluster.certificate_authority.map(PathBuf::from));
        let options = KubeConfigOptions {
            context: Some(name.clone()),
            ..KubeConfigOptions::default()
        };
        let config = (Config::from_custom_kubeconfig(merged, &options).await)
            .with_context(|| format!("{origin}, context {name:?}"))?;
        Ok(Loaded {
            config,
            origin,
            source: Self {
                context: Some(name),
                ..self.clone()
            },
            files,
            proxy_url: cluster.proxy_url,
        })
    }
}

/// The cluster of the context `name`, once all that the context names is known to be defined.
fn cluster_of(kubeconfig: &Kubeconfig, name: &str) -> anyhow::Result<Cluster> {
    let found = kubeconfig.contexts.iter().find(|it| it.name == name);
    let context = found.and_then(|it| it.context.as_ref()).with_context(|| {
        let defined: Vec<_> = kubeconfig.contexts.iter().map(|it| &it.name).collect();
        format!("it has no context {name:?}; it has {defined:?}")
    })?;
    // kube-client would go on as an anonymous user.
    if let Some(user) = context.user.as_ref().filter(|user| !user.is_empty()) {
        ensure!(
            kubeconfig.auth_infos.iter().any(|it| it.name == *user),
            "context {name:?} names the user {user:?}, who is not defined"
        );
    }
    let cluster = &context.cluster;
    let found = kubeconfig.clusters.iter().find(|it| it.name == *cluster);
    (found.and_then(|it| it.cluster.clone())).with_context(|| {
        format!("context {name:?} names the cluster {cluster:?}, which is not defined")
    })
}
