# A drain must not take the daemon from under its clients. Unprepare removes both once they have
# left, and the drain then finishes.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ${name}
  namespace: ${namespace}
  labels: ${labels}
  ownerReferences: ${owners}
spec:
  maxUnavailable: 0
  selector:
    matchLabels: ${selector}
