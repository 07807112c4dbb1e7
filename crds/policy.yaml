# Creating a PbsJob is a shell on the hosts, and only this policy checks as whom. It must be applied
# with the definitions beside it: the operator starts no job that the policy has not seen.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kube-pbs
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [kube-pbs.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [pbsjobs, pbsjobs/status, pbsnodes/status, pbsqueues/status, pbsservers/status]
  matchConditions:
    # The operator is exempt, except for the dry run with which it tests this policy.
    - name: not-the-operator
      expression: >-
        request.userInfo.username != 'system:serviceaccount:kube-pbs:kube-pbs-operator'
        || request.?dryRun.orValue(false)
  variables:
    - name: job
      expression: "request.operation == 'DELETE' ? oldObject : object"
    - name: isStatus
      expression: "request.?subResource.orValue('') == 'status'"
    - name: user
      expression: "variables.job.spec.?user.orValue('guest')"
    # The check names no namespace, so owning one grants nothing.
    - name: mayUse
      expression: >-
        authorizer.group('kube-pbs.io').resource('unixusers').name(variables.user).check('use').allowed()
    - name: isManager
      expression: "authorizer.group('kube-pbs.io').resource('pbsservers').name('pbs').check('manage').allowed()"
    - name: isCleanUp
      expression: >-
        request.userInfo.username in [
          'system:serviceaccount:kube-system:generic-garbage-collector',
          'system:serviceaccount:kube-system:namespace-controller',
          'system:kube-controller-manager']
    - name: notes
      expression: "variables.job.metadata.?annotations.orValue({})"
    - name: oldNotes
      expression: "request.operation == 'CREATE' ? {} : oldObject.metadata.?annotations.orValue({})"
  validations:
    - expression: "request.userInfo.username != 'system:serviceaccount:kube-pbs:kube-pbs-operator'"
      message: the policy is in force
    - expression: "!variables.isStatus"
      message: only the kube-pbs operator may write status
      reason: Forbidden
    - expression: >-
        variables.notes[?'kube-pbs.io/submission'] == variables.oldNotes[?'kube-pbs.io/submission']
      message: only the kube-pbs operator may give a job its number; remove the annotation kube-pbs.io/submission
      reason: Forbidden
    - expression: >-
        variables.notes[?'kube-pbs.io/vouch'] == variables.oldNotes[?'kube-pbs.io/vouch'] || variables.isManager
      message: only a manager may vouch for a job
      reason: Forbidden
    # An owner reference is a way to have a job deleted, so it counts as part of the spec.
    - expression: >-
        variables.isStatus
        || request.operation == 'UPDATE' && object.spec == oldObject.spec
          && (object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences || variables.isCleanUp)
        || variables.mayUse
        || request.operation == 'DELETE' && (variables.isCleanUp || variables.isManager)
      messageExpression: >-
        request.userInfo.username + ' may not act as the Unix user ' + variables.user
        + '; that needs a ClusterRoleBinding that grants "use" on unixusers.kube-pbs.io named ' + variables.user
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kube-pbs
spec:
  policyName: kube-pbs
  validationActions: [Deny]
