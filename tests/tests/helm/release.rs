//! A release named `shop`, in a namespace of its own that enforces the restricted pod security profile.

use std::time::Instant;

use reqwest::Method;
use serde_json::{Value as Json, json};
use tidemark_tests::{Output, PATIENCE, assert_mentions, eventually};

use crate::cluster::Cluster;
use crate::kubelet::Kubelet;
use crate::tools::Helm;

pub struct Release<'a> {
    pub cluster: &'a Cluster,
    namespace: &'a str,
    helm: Helm,
    began: Instant,
    pub kubelet: Kubelet<'a>,
}

impl<'a> Release<'a> {
    /// `version` is `helm` or `helm3`.
    pub async fn prepare(cluster: &'a Cluster, namespace: &'a str, version: &str) -> Self {
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        cluster
            .create("/api/v1/namespaces", json!({"metadata": {"name": namespace, "labels": labels}}))
            .await;
        let helm = Helm::new(version, &cluster.kubeconfig).await;
        let release = Self {
            cluster,
            namespace,
            helm,
            began: Instant::now(),
            kubelet: Kubelet::new(cluster, namespace),
        };
        eventually("the namespace has its account", async || {
            !release.list("serviceaccounts").await.is_empty()
        })
        .await;
        let lax =
            json!({"metadata": {"name": "lax"}, "spec": {"containers": [{"name": "lax", "image": "lax"}]}});
        let (_, refusal) = cluster.send(Method::POST, &release.path("pods"), &lax).await;
        assert_mentions(&refusal.to_string(), &["violates PodSecurity"]);
        release
    }

    /// `resource` is as `pods/NAME`, or with its group as `apps:deployments`.
    pub fn path(&self, resource: &str) -> String {
        match resource.split_once(':') {
            Some((group, resource)) => format!("/apis/{group}/v1/namespaces/{}/{resource}", self.namespace),
            None => format!("/api/v1/namespaces/{}/{resource}", self.namespace),
        }
    }

    pub async fn list(&self, resource: &str) -> Vec<Json> {
        self.cluster.list(&self.path(resource)).await
    }

    pub async fn get(&self, resource: &str) -> Json {
        self.cluster.get(&self.path(resource)).await.unwrap_or_else(|| panic!("there is no {resource}"))
    }

    pub async fn secret(&self, name: &str, data: Json) {
        self.cluster
            .create(&self.path("secrets"), json!({"metadata": {"name": name}, "stringData": data}))
            .await;
    }

    /// Runs `helm VERB shop ARGUMENTS`.
    pub async fn helm(&self, verb: &str, arguments: &[&str]) -> Output {
        eprintln!("helm {verb} in {}, after {:.0?}", self.namespace, self.began.elapsed());
        let timeout = format!("--timeout={}s", PATIENCE.as_secs());
        self.helm.run(&[&[verb, "shop", "--namespace", self.namespace, &timeout], arguments].concat()).await
    }

    /// `verb` is `install` or `upgrade`. `values` override those of `files`.
    pub async fn apply(&self, verb: &str, files: &[&str], config: &str, values: &Json) -> Output {
        let config = format!("--set-file=config={}", self.helm.file("tidemark.toml", config));
        let values = self.helm.file("values.json", values);
        let mut arguments =
            vec![Helm::CHART, "--wait", &config, "--set=image.repository=test,minReadySeconds=0"];
        arguments.extend(files.iter().copied().chain([values.as_str()]).flat_map(|file| ["--values", file]));
        self.helm(verb, &arguments).await
    }
}
