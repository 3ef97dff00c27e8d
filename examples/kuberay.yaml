# Trains codecontest on two nodes of 8 GPUs, with KubeRay 1.6 or newer: kubectl apply -f examples/kuberay.yaml
# It needs the image from the Dockerfile, a secret `skyrl-agent` with DAYTONA_API_KEY, and a ReadWriteMany volume
# claim `skyrl-agent` that holds the prepared tasks in data/harbor.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: codecontest
spec:
  entrypoint: >-
    skyrl-agent train codecontest run_dir=/shared/runs/codecontest trainer.placement.ray_address=auto
    trainer.placement.policy_num_nodes=2 generator.inference_engine.num_engines=8
  backoffLimit: 3 # each retry resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {}
      template: &node
        spec:
          containers:
            - name: ray
              image: skyrl-agent:latest # push it where the cluster can pull it, and put that name here
              env: [{name: HOME, value: /shared}] # the tasks and the downloaded models
              envFrom: [{secretRef: {name: skyrl-agent}}]
              resources:
                limits: {nvidia.com/gpu: 8, cpu: 64, memory: 512Gi}
              volumeMounts:
                - {name: shared, mountPath: /shared}
          volumes:
            - {name: shared, persistentVolumeClaim: {claimName: skyrl-agent}}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template: *node
